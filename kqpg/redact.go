package kqpg

import (
	"errors"
	"fmt"
	"regexp"

	"github.com/jackc/pgx/v5/pgconn"
)

// The consumer logs a processor's errors, and those of PostgreSQL and pgx can quote a message's
// values. They are found by their text, because a function may have wrapped them with %v.
var (
	// A server can translate the severity, which is then another word in capitals.
	serverError = regexp.MustCompile(`(?s)[\p{Lu}\p{Lo}]{2,}: .*\(SQLSTATE \w{5}\)`)
	sqlState    = regexp.MustCompile(`\(SQLSTATE (\w{5})\)`)
	encodeError = regexp.MustCompile(`(?s)(unable to encode|cannot convert|cannot parse|can't scan into) .*`)
	// These codes are about the connection, the server's state, or a name in the statement.
	valueFree = regexp.MustCompile(`^((08|25|28|3D|3F|40|53|55|57P).*|42P01|42501|42703|42883)$`)
)

// A redacted error has another text than its cause.
type redacted struct {
	text  string
	cause error
}

func (e *redacted) Error() string { return e.text }
func (e *redacted) Unwrap() error { return e.cause }

func redact(err error) error {
	if err == nil {
		return nil
	}
	text := err.Error()
	if at := serverError.FindStringIndex(text); at != nil && quotesValues(text) {
		text = text[:at[0]] + summary(err, text) + text[at[1]:]
	}
	text = encodeError.ReplaceAllString(text, "$1 a value")
	if text == err.Error() {
		return err
	}
	return &redacted{text, err}
}

func quotesValues(text string) bool {
	for _, match := range sqlState.FindAllStringSubmatch(text, -1) {
		if !valueFree.MatchString(match[1]) {
			return true
		}
	}
	return false
}

func summary(err error, text string) string {
	state := sqlState.FindString(text)
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr.ConstraintName != "" {
		return fmt.Sprintf("PostgreSQL has refused it for the constraint %q %s", pgErr.ConstraintName, state)
	}
	return "PostgreSQL has refused it " + state
}
