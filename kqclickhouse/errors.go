package kqclickhouse

import (
	"errors"
	"fmt"
	"strings"

	"github.com/ClickHouse/clickhouse-go/v2"

	"github.com/kqbatch/kqbatch"
)

// The codes are those of ClickHouse's ErrorCodes.cpp. No text of these has a value of a row.
var (
	overloads = map[int32]string{
		201: "QUOTA_EXCEEDED", 202: "TOO_MANY_SIMULTANEOUS_QUERIES", 203: "NO_FREE_CONNECTION", 241: "MEMORY_LIMIT_EXCEEDED",
		tooManyParts: "TOO_MANY_PARTS", 439: "CANNOT_SCHEDULE_TASK", 745: "SERVER_OVERLOADED",
	}
	quotable = map[int32]string{
		16: "NO_SUCH_COLUMN_IN_TABLE", 60: "UNKNOWN_TABLE", 81: "UNKNOWN_DATABASE", 115: "UNKNOWN_SETTING", 159: "TIMEOUT_EXCEEDED", 164: "READONLY",
		242: "TABLE_IS_READ_ONLY", 243: "NOT_ENOUGH_SPACE", 452: "SETTING_CONSTRAINT_VIOLATION", 497: "ACCESS_DENIED", 516: "AUTHENTICATION_FAILED",
	}
)

const tooManyParts = 252

// serverError is never permanent: an insert that has failed may have written some of its parts.
func serverError(doing string, err error) error {
	wrapped := fmt.Errorf("kqclickhouse: %s: %w", doing, err)
	exception, ok := errors.AsType[*clickhouse.Exception](err)
	switch {
	case !ok, quotable[exception.Code] != "":
		return wrapped
	case exception.Code == tooManyParts && strings.Contains(exception.Message, "for single INSERT block"): // no pause mends that
		return wrapped
	case overloads[exception.Code] != "":
		return kqbatch.Throttled(wrapped, 0)
	}
	code := strings.TrimSpace(fmt.Sprint(exception.Code, " ", exception.CodeName))
	return &unquoted{fmt.Sprintf("kqclickhouse: %s: error %s, whose text is in the server's log", doing, code), exception}
}

// unquoted leaves out the text of its cause, which may have a value of a row.
type unquoted struct {
	text  string
	cause error
}

func (e *unquoted) Error() string { return e.text }
func (e *unquoted) Unwrap() error { return e.cause }
