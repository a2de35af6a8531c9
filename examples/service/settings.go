package main

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"

	"github.com/kqbatch/kqbatch"
)

type settings struct {
	kafka             kqbatch.KafkaConfig
	consumer          kqbatch.Config
	listen, opsListen string
}

func env(name string) string { return strings.TrimSpace(os.Getenv(name)) }

func settingsFromEnv() (settings, error) {
	s := settings{
		kafka: kqbatch.KafkaConfig{Brokers: []string{cmp.Or(env("KAFKA_BROKERS"), "localhost:9092")}},
		consumer: kqbatch.Config{
			Offset: "first", OrderedCommit: true, Rebalance: kqbatch.Cooperative, MaxRetry: kqbatch.RetryForever,
			CrashLimit: 3, ProcessTimeout: 15 * time.Second,
			DrainTimeout: 25 * time.Second, // leaves 5 s of a 30 s grace period
		},
		listen:    cmp.Or(env("LISTEN"), "127.0.0.1:8080"),
		opsListen: cmp.Or(env("OPS_LISTEN"), "127.0.0.1:8081"),
	}
	var tlsErr, saslErr error
	s.kafka.TLS, tlsErr = tlsFromEnv()
	s.kafka.SASL, saslErr = saslFromEnv()
	stallErr := s.consumer.Set("StallTimeout", env("STALL_TIMEOUT"))
	if stallErr != nil {
		stallErr = fmt.Errorf("STALL_TIMEOUT: %w", stallErr)
	}
	envErr := s.consumer.LoadEnv("KAFKA")
	s.consumer.DeadLetterTopic = cmp.Or(s.consumer.DeadLetterTopic, s.consumer.Group+".dead")
	if env("KAFKA_GROUP") == "" || env("KAFKA_TOPIC")+env("KAFKA_TOPICS")+env("KAFKA_TOPIC_PATTERN") == "" {
		envErr = errors.Join(envErr, errors.New("set KAFKA_TOPICS and KAFKA_GROUP"))
	}
	return s, errors.Join(envErr, tlsErr, saslErr, stallErr)
}

func tlsFromEnv() (*tls.Config, error) {
	caFile := env("KAFKA_CA_FILE")
	on, err := strconv.ParseBool(cmp.Or(env("KAFKA_TLS"), strconv.FormatBool(caFile != "")))
	if err != nil {
		return nil, fmt.Errorf("KAFKA_TLS is %q; want true or false", env("KAFKA_TLS"))
	}
	if !on {
		return nil, nil
	}
	cfg := &tls.Config{MinVersion: tls.VersionTLS12}
	if caFile == "" {
		return cfg, nil
	}
	pem, err := os.ReadFile(caFile)
	if err != nil {
		return nil, fmt.Errorf("KAFKA_CA_FILE: %w", err)
	}
	cfg.RootCAs = x509.NewCertPool()
	if !cfg.RootCAs.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("KAFKA_CA_FILE: %s has no PEM certificate", caFile)
	}
	return cfg, nil
}

func saslFromEnv() (sasl.Mechanism, error) {
	user := env("KAFKA_USERNAME")
	password := os.Getenv("KAFKA_PASSWORD")
	mechanism := strings.ReplaceAll(strings.ToUpper(env("KAFKA_SASL")), "_", "-")
	algorithm, isSCRAM := map[string]scram.Algorithm{"SCRAM-SHA-256": scram.SHA256, "SCRAM-SHA-512": scram.SHA512}[mechanism]
	switch {
	case mechanism == "" && user == "":
		return nil, nil
	case mechanism == "PLAIN":
		return plain.Mechanism{Username: user, Password: password}, nil
	case !isSCRAM:
		return nil, fmt.Errorf("KAFKA_SASL is %q; want PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512", env("KAFKA_SASL"))
	}
	login, err := scram.Mechanism(algorithm, user, password)
	if err != nil { // it quotes the password
		return nil, errors.New("KAFKA_USERNAME or KAFKA_PASSWORD has a character that SCRAM does not allow")
	}
	return login, nil
}
