package kqbatch

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"math/big"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func setenv(t *testing.T, entries ...string) {
	for _, entry := range entries {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv("APP_"+name, value)
	}
}

// writeCertificate writes a certificate and its key to one file.
func writeCertificate(t *testing.T, path string, serial int64) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(serial)}
	cert, err := x509.CreateCertificate(nil, template, template, public, private)
	require.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	data := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	require.NoError(t, os.WriteFile(path, data, 0o600))
}

func TestTheConnectionComesFromTheEnvironmentAsPeopleTypeIt(t *testing.T) {
	setenv(t, `BOOTSTRAP_SERVERS="a, b:9093" `, "SECURITY_PROTOCOL=sasl_ssl", "SASL_MECHANISM=Plain", "USERNAME=$ConnectionString",
		"PASSWORD= 'p' # w\r\n", "RACK=eu-1 # the zone", "COMPRESSION=ZSTD", "GROUP=g", "WORKERS=2", "PORT=tcp://10.0.0.1:9092")
	cfg := KafkaConfig{ClientID: "kept"}
	require.NoError(t, cfg.LoadEnv("app_"))
	assert.Equal(t, "{Brokers:[a:9092 b:9093] ClientID:kept TLS:true Login:PLAIN Rack:eu-1}", cfg.String())
	assert.Equal(t, &plain.Mechanism{Username: "$ConnectionString", Password: " 'p' # w"}, cfg.SASL)
	assert.Equal(t, "ZSTD", cfg.Compression)
}

func TestBothKindsOfSettingsShareAPrefix(t *testing.T) {
	for setting, others := range connectionNames {
		for _, name := range append(others, setting) {
			setenv(t, name+"=x")
		}
	}
	require.NoError(t, new(Config).LoadEnv("APP"))
	for _, field := range fieldNames() {
		t.Setenv("OTHER_"+strings.ToUpper(field), "x")
	}
	require.NoError(t, new(KafkaConfig).LoadEnv("OTHER"))
}

func TestAClientCertificateIsReadAgainForEachConnection(t *testing.T) {
	dir := t.TempDir()
	file, password := filepath.Join(dir, "client.pem"), filepath.Join(dir, "password")
	writeCertificate(t, file, 1)
	require.NoError(t, os.WriteFile(password, []byte("secret\n"), 0o600))
	setenv(t, "CA_FILE="+file, "CERT_FILE="+file, "KEY_FILE="+file, "SASL=scram_sha_512", "USERNAME=u", "PASSWORD_FILE="+password)
	var cfg KafkaConfig
	require.NoError(t, cfg.LoadEnv("APP"))
	assert.Equal(t, "SCRAM-SHA-512", cfg.SASL.Name())
	assert.False(t, cfg.TLS.RootCAs.Equal(x509.NewCertPool()))
	writeCertificate(t, file, 2)
	pair, err := cfg.TLS.GetClientCertificate(nil)
	require.NoError(t, err)
	assert.EqualValues(t, 2, pair.Leaf.SerialNumber.Int64())
}

func TestABadConnectionIsRefusedByNameAndWithNoSecret(t *testing.T) {
	for want, entries := range map[string][]string{
		"APP_BROKERS: Brokers has":                       {"BROKERS=SASL_SSL://u:hunter2@host:9092/"},
		"APP_BROKERS: APP_BROKER is set too":             {"BROKERS=a", "BROKER=b"},
		"APP_COMPRESSION: Compression is":                {"COMPRESSION=brotli"},
		"APP_TLS: it is \"maybe\"":                       {"TLS=maybe"},
		"APP_CA_FILE turns TLS on, and APP_TLS does not": {"TLS=off", "CA_FILE=ca.pem"},
		"APP_CA_FILE: the file has no PEM":               {"CA_FILE=go.mod"},
		"APP_KEY_FILE: cannot read":                      {"CERT_FILE=go.mod", "KEY_FILE=-----BEGIN hunter2"},
		"APP_CERT_FILE: it needs KEY_FILE":               {"CERT_FILE=go.mod"},
		"APP_SSL_KEYSTORE_PASSWORD: it is no setting":    {"SSL_KEYSTORE_PASSWORD=hunter2"},
		"APP_KAFKA_CA_CERT: it is no setting":            {"KAFKA_CA_CERT=ca.pem"},
		"the nearest is PASSWORD":                        {"PASWORD=hunter2"},
		"APP_USERNAME: it needs SASL":                    {"USERNAME=u", "PASSWORD=hunter2"},
		"APP_SECURITY_PROTOCOL: it needs SASL":           {"SECURITY_PROTOCOL=SASL_SSL"},
		"the nearest is \"SASL_SSL\"":                    {"SECURITY_PROTOCOL=SASL_TLS"},
		"APP_SASL: it is \"GSSAPI\"":                     {"SASL=GSSAPI"},
		"APP_SASL: it needs USERNAME":                    {"SASL=PLAIN", "PASSWORD=hunter2"},
		"SCRAM does not allow":                           {"SASL=SCRAM-SHA-256", "USERNAME=u", "PASSWORD=hunter2\x07"},
	} {
		t.Run(want, func(t *testing.T) {
			setenv(t, append(entries, "RACK=r")...)
			var cfg KafkaConfig
			err := cfg.LoadEnv("APP")
			require.ErrorContains(t, err, want)
			assert.NotContains(t, fmt.Sprint(err), "hunter2")
			assert.Zero(t, cfg)
		})
	}
}
