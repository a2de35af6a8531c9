package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/segmentio/kafka-go/sasl"
	"github.com/twmb/franz-go/pkg/kgo"
	franzsasl "github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
)

// Config says how to reach the cluster.
type Config struct {
	Brokers    []string // host:port
	ClientID   string
	Rack       string
	TLS        *tls.Config
	SASL       sasl.Mechanism
	OAuthToken func(context.Context) (string, error)
	Dial       func(ctx context.Context, network, address string) (net.Conn, error)

	AllowPlaintextLogin bool
	Compression         kgo.CompressionCodec // of what is produced

	wrap func(net.Conn) net.Conn // if set, it goes around each connection
}

// Login returns the name of the SASL mechanism, or "" for none.
func (cfg Config) Login() string {
	switch {
	case cfg.SASL != nil:
		return cfg.SASL.Name()
	case cfg.OAuthToken != nil:
		return "OAUTHBEARER"
	}
	return ""
}

// CheckLogin refuses a login that would send its secret over the network as it is.
func (cfg Config) CheckLogin(address string) error {
	bare := cfg.Login() == "PLAIN" || cfg.Login() == "OAUTHBEARER"
	if !bare || cfg.TLS != nil || cfg.AllowPlaintextLogin {
		return nil
	}
	host, _, _ := net.SplitHostPort(address)
	if strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback() {
		return nil
	}
	return fmt.Errorf("a %s login would send its secret to %s unencrypted; set KafkaConfig.TLS, or AllowPlaintextLogin if something else encrypts the connection", cfg.Login(), address)
}

// Options returns those of every franz-go client. It ties dials and logins to open, and gives each timeout.
func (cfg Config) Options(open context.Context, timeout time.Duration) []kgo.Opt {
	opts := []kgo.Opt{kgo.WithContext(open), kgo.ClientID(cfg.ClientID), kgo.Dialer(func(ctx context.Context, network, address string) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		defer context.AfterFunc(open, cancel)()
		return cfg.dial(ctx, network, address)
	})}
	opts = append(opts, kgo.MaxVersions(versions), kgo.DisableClientMetrics())
	switch {
	case cfg.SASL != nil:
		opts = append(opts, kgo.SASL(mechanism{cfg.SASL, timeout}))
	case cfg.OAuthToken != nil:
		opts = append(opts, kgo.SASL(oauth.Oauth(func(ctx context.Context) (oauth.Auth, error) {
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			token, err := cfg.OAuthToken(ctx)
			if err != nil {
				return oauth.Auth{}, fmt.Errorf("OAuthToken: %w", err)
			}
			return oauth.Auth{Token: strings.TrimSpace(token)}, nil
		})))
	}
	return opts
}

// dial applies TLS itself, because franz-go takes either a dialer or TLS.
func (cfg Config) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if err := cfg.CheckLogin(address); err != nil { // the metadata can name any host
		return nil, err
	}
	dial := cfg.Dial
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	conn, err := dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	if cfg.TLS != nil {
		settings := cfg.TLS.Clone()
		host, _, _ := net.SplitHostPort(address)
		settings.ServerName = cmp.Or(settings.ServerName, host)
		conn = tls.Client(conn, settings)
	}
	conn = &socket{Conn: conn}
	if cfg.wrap != nil {
		conn = cfg.wrap(conn)
	}
	return conn, nil
}

// A mechanism is one of kafka-go's, for franz-go.
type mechanism struct {
	sasl.Mechanism
	timeout time.Duration
}

func (m mechanism) Authenticate(ctx context.Context, address string) (franzsasl.Session, []byte, error) {
	host, port, _ := net.SplitHostPort(address)
	number, _ := strconv.Atoi(port)
	ctx = sasl.WithMetadata(ctx, &sasl.Metadata{Host: host, Port: number}) // MSK's IAM mechanism signs the host
	bounded, cancel := context.WithTimeout(ctx, m.timeout)
	defer cancel()
	machine, first, err := m.Start(bounded)
	return session(func(challenge []byte) (bool, []byte, error) { return machine.Next(ctx, challenge) }), first, err
}

type session func(challenge []byte) (done bool, response []byte, err error)

func (s session) Challenge(challenge []byte) (bool, []byte, error) { return s(challenge) }
