package kqbatch

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"
)

// LoadEnv sets the connection from the variables that begin with prefix, which it may share with
// Config.LoadEnv. With "APP" they are:
//
//	APP_BROKERS                    host:port, with commas between
//	APP_TLS                        true or false; any of the next three turns it on
//	APP_CA_FILE                    PEM certificates to trust, in the place of the system's
//	APP_CERT_FILE, APP_KEY_FILE    the client's own, which are read again for each connection
//	APP_SASL                       PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512
//	APP_USERNAME, APP_PASSWORD     the password is taken as it is; APP_PASSWORD_FILE names a file that has it
//	APP_CLIENT_ID, APP_RACK, APP_COMPRESSION, APP_ALLOW_PLAINTEXT_LOGIN
//
// It also knows other clients' names, such as APP_BOOTSTRAP_SERVERS and APP_SECURITY_PROTOCOL. It refuses
// a variable that looks meant for the connection and that it does not know, such as APP_SSL_KEYSTORE_LOCATION.
// The error names every bad variable and never a password, and then nothing is changed.
func (cfg *KafkaConfig) LoadEnv(prefix string) error {
	found, err := variables(prefix)
	if err != nil {
		return err
	}
	env := connectionEnv{given: map[string]variable{}}
	for _, v := range found {
		env.add(v)
	}
	loaded := *cfg
	env.loadPlainSettings(&loaded)
	env.loadTLS(&loaded)
	env.loadLogin(&loaded)
	if env.errs == nil {
		*cfg = loaded
	}
	return errors.Join(env.errs...)
}

// connectionNames has each setting, and the other names that it goes by.
var connectionNames = map[string][]string{
	"BROKERS":               {"BROKER", "BOOTSTRAP_SERVERS", "BOOTSTRAP_SERVER", "BOOTSTRAP_BROKERS", "BROKER_LIST"},
	"CLIENT_ID":             nil,
	"RACK":                  {"CLIENT_RACK"},
	"COMPRESSION":           {"COMPRESSION_TYPE"},
	"ALLOW_PLAINTEXT_LOGIN": nil,
	"SECURITY_PROTOCOL":     nil,
	"TLS":                   {"SSL", "TLS_ENABLED", "SSL_ENABLED", "USE_TLS", "USE_SSL", "ENABLE_TLS", "ENABLE_SSL"},
	"CA_FILE":               {"TLS_CA_FILE", "SSL_CA_FILE", "SSL_CA_LOCATION"},
	"CERT_FILE":             {"TLS_CERT_FILE", "SSL_CERT_FILE", "SSL_CERTIFICATE_LOCATION"},
	"KEY_FILE":              {"TLS_KEY_FILE", "SSL_KEY_FILE", "SSL_KEY_LOCATION"},
	"SASL":                  {"SASL_MECHANISM", "SASL_MECHANISMS"},
	"USERNAME":              {"SASL_USERNAME", "SASL_USER"},
	"PASSWORD":              {"SASL_PASSWORD"},
	"PASSWORD_FILE":         {"SASL_PASSWORD_FILE"},
}

// A connectionEnv is the variables of a connection, and what is wrong with them.
type connectionEnv struct {
	given map[string]variable // by setting
	errs  []error
}

func (e *connectionEnv) refuse(v variable, format string, args ...any) {
	e.errs = append(e.errs, fmt.Errorf("kqbatch: %s: %w", v.name, fmt.Errorf(format, args...)))
}

// securityWords begin the names of settings without which a connection may be unprotected.
var securityWords = []string{"TLS", "SSL", "SASL", "CA", "TRUSTSTORE", "KEYSTORE"}

func (e *connectionEnv) add(v variable) {
	v.setting = strings.TrimPrefix(v.setting, "KAFKA_")
	for setting, others := range connectionNames {
		if _, distance := nearest(v.setting, append([]string{setting}, others...)); distance > 0 {
			continue
		}
		if first, twice := e.given[setting]; twice && first.value != v.value {
			e.refuse(v, "%s is set too, to another value; want one of them", first.name)
		}
		e.given[setting] = v
		return
	}
	settings := slices.Sorted(maps.Keys(connectionNames))
	setting, distance := nearest(v.setting, settings)
	family, _, _ := strings.Cut(v.setting, "_")
	switch {
	case distance == 1 && len(setting) > len("SASL"):
		e.refuse(v, "it is no setting; the nearest is %s", setting)
	case slices.Contains(securityWords, family):
		e.refuse(v, "it is no setting; those of the connection are %s", strings.Join(settings, ", "))
	}
}

func (e *connectionEnv) text(setting string) string { return unwrap(e.given[setting].value) }

func (e *connectionEnv) has(setting string) bool { return e.text(setting) != "" }

func (e *connectionEnv) flag(setting string) bool {
	on, err := parseBool(e.text(setting))
	if err != nil {
		e.refuse(e.given[setting], "it is %.40q; %w", e.text(setting), err)
	}
	return on
}

func (e *connectionEnv) loadPlainSettings(cfg *KafkaConfig) {
	// Each is tried alone, so that a fault has the name of its variable.
	load := func(setting string, set func(*KafkaConfig, string)) {
		if !e.has(setting) {
			return
		}
		probe := KafkaConfig{Brokers: []string{"localhost"}}
		set(&probe, e.text(setting))
		for _, fault := range NewKafka(probe).invalid {
			e.refuse(e.given[setting], "%s", strings.TrimPrefix(fault.Error(), "kqbatch: "))
		}
		set(cfg, e.text(setting))
	}
	load("BROKERS", func(cfg *KafkaConfig, text string) { cfg.Brokers = []string{text} })
	load("CLIENT_ID", func(cfg *KafkaConfig, text string) { cfg.ClientID = text })
	load("RACK", func(cfg *KafkaConfig, text string) { cfg.Rack = text })
	load("COMPRESSION", func(cfg *KafkaConfig, text string) { cfg.Compression = text })
	if e.has("BROKERS") {
		cfg.Brokers = NewKafka(*cfg).cfg.Brokers
	}
	if e.has("ALLOW_PLAINTEXT_LOGIN") {
		cfg.AllowPlaintextLogin = e.flag("ALLOW_PLAINTEXT_LOGIN")
	}
}

// protocol reads Kafka's security.protocol.
func (e *connectionEnv) protocol() (encrypts, logsIn bool) {
	text := bare(e.text("SECURITY_PROTOCOL"))
	return strings.HasSuffix(text, "ssl"), strings.HasPrefix(text, "sasl")
}

func (e *connectionEnv) loadTLS(cfg *KafkaConfig) {
	var on, off []string // the variables that say so
	vote := func(setting string, encrypts bool) {
		if encrypts {
			on = append(on, e.given[setting].name)
		} else {
			off = append(off, e.given[setting].name)
		}
	}
	for _, file := range []string{"CA_FILE", "CERT_FILE", "KEY_FILE"} {
		if e.has(file) {
			vote(file, true)
		}
	}
	if e.has("TLS") {
		vote("TLS", e.flag("TLS"))
	}
	if text := e.text("SECURITY_PROTOCOL"); text != "" {
		if _, err := choose[int](text, "PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"); err != nil {
			e.refuse(e.given["SECURITY_PROTOCOL"], "it is %.40q; %w", text, err)
		}
		encrypts, _ := e.protocol()
		vote("SECURITY_PROTOCOL", encrypts)
	}
	switch {
	case on != nil && off != nil:
		e.errs = append(e.errs, fmt.Errorf("kqbatch: %s turns TLS on, and %s does not; want them to agree", on[0], off[0]))
	case off != nil:
		cfg.TLS = nil
	case on != nil:
		cfg.TLS = cfg.TLS.Clone()
		if cfg.TLS == nil {
			cfg.TLS = &tls.Config{MinVersion: tls.VersionTLS12}
		}
		e.loadRoots(cfg.TLS)
		e.loadCertificate(cfg.TLS)
	}
}

// read returns the file that a setting names. The error leaves the name out, which may be the secret itself.
func (e *connectionEnv) read(setting string) (data []byte, ok bool) {
	data, err := os.ReadFile(e.text(setting))
	if err != nil {
		e.refuse(e.given[setting], "cannot read the file that it names: %w", errors.Unwrap(err))
	}
	return data, err == nil
}

func (e *connectionEnv) loadRoots(settings *tls.Config) {
	if !e.has("CA_FILE") {
		return
	}
	settings.RootCAs = x509.NewCertPool()
	if pem, ok := e.read("CA_FILE"); ok && !settings.RootCAs.AppendCertsFromPEM(pem) {
		e.refuse(e.given["CA_FILE"], "the file has no PEM certificate")
	}
}

func (e *connectionEnv) loadCertificate(settings *tls.Config) {
	switch {
	case !e.has("CERT_FILE") && !e.has("KEY_FILE"):
		return
	case !e.has("KEY_FILE"):
		e.refuse(e.given["CERT_FILE"], "it needs KEY_FILE too; for the brokers' certificate, use CA_FILE")
		return
	case !e.has("CERT_FILE"):
		e.refuse(e.given["KEY_FILE"], "it needs CERT_FILE too")
		return
	}
	cert, certOK := e.read("CERT_FILE")
	key, keyOK := e.read("KEY_FILE")
	if _, err := tls.X509KeyPair(cert, key); err != nil && certOK && keyOK {
		e.refuse(e.given["CERT_FILE"], "%w", err)
	}
	certFile := e.text("CERT_FILE")
	keyFile := e.text("KEY_FILE")
	settings.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { // files are renewed in place
		pair, err := tls.LoadX509KeyPair(certFile, keyFile)
		return &pair, err
	}
}

var scramAlgorithms = map[string]scram.Algorithm{"scramsha256": scram.SHA256, "scramsha512": scram.SHA512}

func (e *connectionEnv) loadLogin(cfg *KafkaConfig) {
	const mechanisms = "PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512"
	if !e.has("SASL") {
		_, logsIn := e.protocol()
		for _, setting := range []string{"USERNAME", "PASSWORD", "PASSWORD_FILE"} {
			if e.has(setting) {
				e.refuse(e.given[setting], "it needs SASL too: %s", mechanisms)
				return
			}
		}
		if logsIn && cfg.SASL == nil && cfg.OAuthToken == nil {
			e.refuse(e.given["SECURITY_PROTOCOL"], "it needs SASL too: %s", mechanisms)
		}
		return
	}
	mechanism := bare(e.text("SASL"))
	user := e.text("USERNAME")
	password, readable := e.password()
	switch algorithm := scramAlgorithms[mechanism]; {
	case algorithm == nil && mechanism != "plain":
		e.refuse(e.given["SASL"], "it is %.20q; want %s. For another login, set KafkaConfig.SASL or OAuthToken in code", e.text("SASL"), mechanisms)
	case !readable:
	case user == "" || password == "":
		e.refuse(e.given["SASL"], "it needs USERNAME too, and PASSWORD or PASSWORD_FILE")
	case algorithm == nil:
		cfg.SASL = &plain.Mechanism{Username: user, Password: password}
	default:
		var err error
		cfg.SASL, err = scram.Mechanism(algorithm, user, password)
		if err != nil { // which quotes the password
			e.refuse(e.given["SASL"], "USERNAME or PASSWORD has a character that SCRAM does not allow")
		}
	}
}

func (e *connectionEnv) password() (_ string, ok bool) {
	data := []byte(e.given["PASSWORD"].value)
	switch {
	case !e.has("PASSWORD_FILE"):
		ok = true
	case len(data) > 0:
		e.refuse(e.given["PASSWORD_FILE"], "%s is set too; want one of them", e.given["PASSWORD"].name)
	default:
		data, ok = e.read("PASSWORD_FILE")
	}
	return strings.TrimRight(strings.TrimPrefix(string(data), "\ufeff"), "\r\n"), ok
}
