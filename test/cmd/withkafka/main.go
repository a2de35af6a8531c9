// Command withkafka runs a command beside an Apache Kafka broker, which it stops
// afterwards. If KQBATCH_BROKERS already names brokers, it starts none.
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"

	"github.com/kqbatch/kqbatch/test/rig"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	if len(args) == 0 {
		return errors.New("usage: withkafka command [argument ...]")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if !rig.Real() {
		kafka, err := rig.StartApache(1)
		if err != nil {
			return err
		}
		defer kafka.Close()
		log.Printf("Apache Kafka %s is at %s", rig.KafkaVersion, kafka.Addrs[0])
		cmd.Env = append(os.Environ(), rig.BrokersVar+"="+strings.Join(kafka.Addrs, ","), rig.SecureVar+"="+kafka.SecureAddr, rig.CertVar+"="+kafka.CertFile)
	}
	return cmd.Run()
}
