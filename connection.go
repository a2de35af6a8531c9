package kqbatch

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/segmentio/kafka-go/sasl"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch/internal/cluster"
)

// KafkaConfig says how to reach a cluster. Printed or logged, it shows no secret. But fmt
// cannot ask an unexported field how to print itself: there, give SASL as a pointer.
type KafkaConfig struct {
	// Brokers has at least one "host:port". The port defaults to 9092, and an
	// entry may be a comma-separated list.
	Brokers []string
	// ClientID names the client to the brokers. Default "kqbatch".
	ClientID string
	// TLS, if set, encrypts every connection.
	TLS *tls.Config
	// SASL, if set, logs in: see kafka-go's sasl/plain and sasl/scram.
	SASL sasl.Mechanism
	// OAuthToken, if set, logs in with OAUTHBEARER instead. It is asked at each login,
	// from many goroutines, so it should keep a token until that is about to expire.
	OAuthToken func(context.Context) (string, error)
	// AllowPlaintextLogin lets PLAIN and OAUTHBEARER, which send their secret as it is, log in
	// without TLS to a broker that is not on loopback. Set it where a tunnel or a mesh encrypts.
	AllowPlaintextLogin bool
	// Rack, if set, lets brokers with a replica selector serve fetches from the
	// replica whose broker.rack is the same.
	Rack string
	// Compression is that of the batches which producers and dead-letter topics write:
	// "none" (the default), "gzip", "snappy", "lz4" or "zstd".
	Compression string
	// Dial, if set, opens the connections that TLS and SASL then run on.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// Kafka is the settings that consumers and producers share. It holds no
// connections, and needs no closing.
type Kafka struct {
	cfg     *cluster.Config // a pointer, so that fmt shows no password even where it cannot call Format
	invalid faults
}

var codecs = map[string]kgo.CompressionCodec{
	"": kgo.NoCompression(), "none": kgo.NoCompression(),
	"gzip": kgo.GzipCompression(), "snappy": kgo.SnappyCompression(), "lz4": kgo.Lz4Compression(), "zstd": kgo.ZstdCompression(),
}

// NewKafka does no I/O. Faults in cfg are reported by Start, Push and Send.
func NewKafka(cfg KafkaConfig) *Kafka {
	k := &Kafka{cfg: &cluster.Config{
		ClientID: cmp.Or(strings.TrimSpace(cfg.ClientID), "kqbatch"), Rack: strings.TrimSpace(cfg.Rack),
		TLS: cfg.TLS, SASL: cfg.SASL, OAuthToken: cfg.OAuthToken, Dial: cfg.Dial, AllowPlaintextLogin: cfg.AllowPlaintextLogin,
	}}
	list := strings.Join(cfg.Brokers, ",")
	list = list[max(strings.LastIndex(list, "@"), 0):] // what precedes may be a password, commas and all
	for entry := range strings.SplitSeq(list, ",") {
		entry = strings.TrimSpace(entry)
		if entry == "" {
			continue
		}
		address, err := brokerAddress(entry)
		if err != nil { // a URL's query, or the rest of a connection string, may hold a key
			k.invalid.add("Brokers has %q; %v", strings.TrimPrefix(entry[:strings.IndexAny(entry+"?", "?;")], "@"), err)
			continue
		}
		if err := k.cfg.CheckLogin(address); err != nil {
			k.invalid.add("%w", err)
		}
		k.cfg.Brokers = append(k.cfg.Brokers, address)
	}
	if len(k.cfg.Brokers)+len(k.invalid) == 0 {
		k.invalid.add(`Brokers is empty; want at least one address, such as "localhost:9092"`)
	}
	if cfg.SASL != nil && cfg.OAuthToken != nil {
		k.invalid.add("SASL and OAuthToken are both set; want one of them")
	}
	codec, known := codecs[strings.ToLower(strings.TrimSpace(cfg.Compression))]
	if !known {
		k.invalid.add("Compression is %.40q; want none, gzip, snappy, lz4 or zstd", cfg.Compression)
	}
	k.cfg.Compression = codec
	k.invalid.name("Rack", k.cfg.Rack)
	k.invalid.name("ClientID", k.cfg.ClientID)
	return k
}

func brokerAddress(entry string) (string, error) {
	if strings.ContainsAny(entry, "/@") {
		return "", errors.New("want host:port, not a URL; KafkaConfig.TLS and SASL choose the protocol")
	}
	if strings.Trim(entry, "0123456789") == "" {
		return "", errors.New("that is a port with no host; want host:port, such as localhost:" + entry)
	}
	if ip, err := netip.ParseAddr(strings.Trim(entry, "[]")); err == nil {
		return net.JoinHostPort(ip.String(), "9092"), nil
	}
	if !strings.Contains(entry, ":") {
		entry += ":9092"
	}
	host, port, err := net.SplitHostPort(entry)
	if n, _ := strconv.Atoi(port); err != nil || n < 1 || n > 65535 || strings.ContainsAny(host, " \t;\"'") {
		return "", errors.New("want host:port with a port from 1 to 65535, and commas between addresses")
	}
	return net.JoinHostPort(cmp.Or(host, "localhost"), port), nil
}

// settings returns k's configuration, and adds its faults to f. k may be nil.
func (k *Kafka) settings(f *faults) cluster.Config {
	if k == nil || k.cfg == nil {
		f.add("the *Kafka is nil or zero; want the result of NewKafka with Brokers")
		return cluster.Config{}
	}
	*f = append(*f, k.invalid...)
	return *k.cfg
}

// String shows the settings that are no secret.
func (k Kafka) String() string {
	if k.cfg == nil {
		return "{}"
	}
	return fmt.Sprintf("{Brokers:%v ClientID:%s TLS:%t Login:%s Rack:%s}", k.cfg.Brokers, k.cfg.ClientID, k.cfg.TLS != nil, cmp.Or(k.cfg.Login(), "none"), k.cfg.Rack)
}

// Format prints String, for every verb.
func (k Kafka) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, k.String()) }

// LogValue is String, for log/slog.
func (k Kafka) LogValue() slog.Value { return slog.StringValue(k.String()) }

// String shows the settings that are no secret.
func (cfg KafkaConfig) String() string { return NewKafka(cfg).String() }

// Format prints String, for every verb.
func (cfg KafkaConfig) Format(f fmt.State, verb rune) { NewKafka(cfg).Format(f, verb) }

// LogValue is String, for log/slog.
func (cfg KafkaConfig) LogValue() slog.Value { return NewKafka(cfg).LogValue() }
