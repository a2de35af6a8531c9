package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/internal/cluster"
)

const envPrefix = "KQBATCH_"

type connectionFlags struct {
	Brokers             string        `short:"b" placeholder:"HOST:PORT,..." help:"The default is localhost:9092."`
	TLS                 *bool         `help:"Encrypt. Any of the next three flags does too."`
	CAFile              string        `name:"ca-file" placeholder:"PEM" help:"The certificates to trust, in the place of the system's."`
	CertFile            string        `placeholder:"PEM" help:"The client's certificate."`
	KeyFile             string        `placeholder:"PEM" help:"Its key."`
	SASL                string        `placeholder:"MECHANISM" help:"PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512."`
	Username            string        `placeholder:"NAME" help:"For --sasl."`
	PasswordFile        string        `placeholder:"FILE" help:"For --sasl."`
	AllowPlaintextLogin *bool         `help:"Let PLAIN log in without TLS, where a tunnel encrypts."`
	Timeout             time.Duration `default:"10s" help:"How long to wait for an answer, except while an archive runs."`
}

// A connection is a cluster that has answered.
type connection struct {
	cfg     kqbatch.KafkaConfig
	client  *kgo.Client
	admin   *kadm.Client
	timeout time.Duration
}

// settings puts each flag in the place of its variable, so that LoadEnv reads both in the same way.
func (f connectionFlags) settings() (kqbatch.KafkaConfig, error) {
	text := func(flag *bool) string {
		if flag == nil {
			return ""
		}
		return strconv.FormatBool(*flag)
	}
	var names []string // of the variables, each with its flag
	for _, flag := range [][2]string{
		{"brokers", f.Brokers}, {"tls", text(f.TLS)}, {"ca-file", f.CAFile}, {"cert-file", f.CertFile}, {"key-file", f.KeyFile}, {"sasl", f.SASL},
		{"username", f.Username}, {"password-file", f.PasswordFile}, {"allow-plaintext-login", text(f.AllowPlaintextLogin)},
	} {
		if flag[1] == "" {
			continue
		}
		variable := envPrefix + strings.ToUpper(strings.ReplaceAll(flag[0], "-", "_"))
		names = append(names, variable, "--"+flag[0])
		if err := os.Setenv(variable, flag[1]); err != nil {
			return kqbatch.KafkaConfig{}, fmt.Errorf("--%s: %w", flag[0], err)
		}
	}
	if f.PasswordFile != "" {
		_ = os.Unsetenv(envPrefix + "PASSWORD") // which fails only for a bad name
	}
	cfg := kqbatch.KafkaConfig{Brokers: []string{"localhost:9092"}, ClientID: "kqbatch"}
	if err := cfg.LoadEnv(envPrefix); err != nil {
		return cfg, errors.New(strings.NewReplacer(names...).Replace(err.Error()))
	}
	return cfg, nil
}

func (f connectionFlags) open(ctx context.Context) (*connection, error) {
	if f.Timeout < time.Second || f.Timeout > 10*time.Minute {
		return nil, usage(fmt.Errorf("--timeout is %v; want 1s to 10m", f.Timeout))
	}
	cfg, err := f.settings()
	if err != nil {
		return nil, usage(err)
	}
	brokers := cluster.Config{ClientID: cfg.ClientID, TLS: cfg.TLS, SASL: cfg.SASL, AllowPlaintextLogin: cfg.AllowPlaintextLogin}
	if brokers.CheckLogin(cfg.Brokers[0]) != nil {
		return nil, usage(errors.New("a PLAIN login would send its password unencrypted; add --tls, or --allow-plaintext-login if a tunnel encrypts"))
	}
	client, err := kgo.NewClient(append(brokers.Options(ctx, f.Timeout), kgo.SeedBrokers(cfg.Brokers...), kgo.RetryTimeout(f.Timeout), kgo.RequestTimeoutOverhead(f.Timeout),
		kgo.KeepControlRecords(), kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()))...)
	if err != nil {
		return nil, usage(err)
	}
	if err := client.Ping(ctx); err != nil {
		client.Close()
		return nil, failed("cannot connect to "+strings.Join(cfg.Brokers, ", "), err)
	}
	return &connection{cfg: cfg, client: client, admin: kadm.NewClient(client), timeout: f.Timeout}, nil
}

// failed returns nil if err is nil.
func failed(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", what, cluster.Translate(err))
}

// checkTopics returns an error unless each topic exists, and may be described.
func (c *connection) checkTopics(ctx context.Context, topics ...string) error {
	if slices.Contains(topics, "") {
		return usage(errors.New("the name of the topic is empty"))
	}
	details, err := c.admin.ListTopics(ctx, topics...)
	if err != nil {
		return failed("cannot describe "+strings.Join(topics, ", "), err)
	}
	for _, topic := range topics {
		err := details[topic].Err
		if errors.Is(err, kerr.UnknownTopicOrPartition) || errors.Is(err, kerr.InvalidTopicException) || !details.Has(topic) {
			return notFound("the topic %q does not exist", topic)
		}
		if err != nil {
			return failed("cannot describe "+topic, err)
		}
	}
	return nil
}

// commits returns none for a group that does not exist.
func (c *connection) commits(ctx context.Context, group string) (kadm.OffsetResponses, error) {
	commits, err := c.admin.FetchOffsets(ctx, group)
	if errors.Is(err, kerr.GroupIDNotFound) {
		return nil, nil
	}
	return commits, failed("cannot fetch the commits of the group", err)
}

// bounds returns where each partition of the topics begins and ends.
func (c *connection) bounds(ctx context.Context, topics ...string) (starts, ends kadm.ListedOffsets, err error) {
	if err := c.checkTopics(ctx, topics...); err != nil {
		return nil, nil, err
	}
	starts, startErr := c.admin.ListStartOffsets(ctx, topics...)
	ends, endErr := c.admin.ListEndOffsets(ctx, topics...)
	return starts, ends, failed("cannot list the offsets", cmp.Or(startErr, endErr, starts.Error(), ends.Error()))
}
