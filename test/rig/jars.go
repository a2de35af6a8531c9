// Package rig provides brokers for tests and benchmarks: kfake in the process,
// or Apache Kafka, which it fetches with Maven and runs on loopback.
package rig

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// toolsVersion is that of Kafka's Java clients and tools, and by default of its brokers.
const toolsVersion = "4.4.0"

// KafkaVersion is the Apache Kafka that the rig runs.
var KafkaVersion = cmp.Or(os.Getenv("KQBATCH_KAFKA_VERSION"), toolsVersion)

// Logging names a matching API and backend; Maven would pick an older API.
var Logging = []string{"org.slf4j:slf4j-api:2.0.20", "org.slf4j:slf4j-simple:2.0.20"}

// ClassPath fetches artifacts ("group:name:version") and their dependencies
// into the user's cache directory, once, and returns a Java class path.
func ClassPath(artifacts ...string) (string, error) {
	pom := "<project><modelVersion>4.0.0</modelVersion><groupId>kqbatch</groupId><artifactId>rig</artifactId><version>0</version><dependencies>"
	for _, artifact := range artifacts {
		parts := strings.Split(artifact, ":")
		pom += fmt.Sprintf("<dependency><groupId>%s</groupId><artifactId>%s</artifactId><version>%s</version></dependency>", parts[0], parts[1], parts[2])
	}
	pom += "</dependencies></project>"

	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "kqbatch", fmt.Sprintf("jars-%.8x", sha256.Sum256([]byte(pom))))
	classPath := filepath.Join(dir, "libs", "*")
	if _, err := os.Stat(filepath.Dir(classPath)); err == nil {
		return classPath, nil
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	if err := os.WriteFile(filepath.Join(dir, "pom.xml"), []byte(pom), 0o644); err != nil {
		return "", err
	}
	mvn := exec.Command("mvn", "-B", "-q", "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies", "-DoutputDirectory=partial")
	mvn.Dir = dir
	if out, err := mvn.CombinedOutput(); err != nil {
		return "", fmt.Errorf("fetching jars needs Maven and Java 17: %w\n%s", err, out)
	}
	return classPath, os.Rename(filepath.Join(dir, "partial"), filepath.Dir(classPath))
}

// Java returns a command that runs one of Apache Kafka's main classes.
func Java(args ...string) (*exec.Cmd, error) { return java(toolsVersion, args...) }

func java(version string, args ...string) (*exec.Cmd, error) {
	classPath, err := ClassPath(append([]string{"org.apache.kafka:kafka_2.13:" + version, "org.apache.kafka:kafka-tools:" + version}, Logging...)...)
	if err != nil {
		return nil, err
	}
	return exec.Command("java", append([]string{"-Xmx2g", "-XX:+UseSerialGC", "-cp", classPath}, args...)...), nil
}

// Tool returns a command that runs a class under org.apache.kafka.tools.
func Tool(class string, args ...string) (*exec.Cmd, error) {
	return Java(append([]string{"-XX:TieredStopAtLevel=1", "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "org.apache.kafka.tools." + class}, args...)...)
}
