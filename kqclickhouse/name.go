package kqclickhouse

import (
	"fmt"
	"regexp"
	"strings"
)

// A name is that of a table.
type name struct{ database, table string }

// String returns the name as SQL.
func (n name) String() string { return quote(n.database) + "." + quote(n.table) }

func quote(identifier string) string {
	return "`" + strings.NewReplacer(`\`, `\\`, "`", "\\`").Replace(identifier) + "`"
}

// plainName has only what clickhouse-go, which takes an INSERT apart again, passes on unchanged.
var plainName = regexp.MustCompile(`^[\pL\pN_-]+$`)

// parseName reads a name as a user types it. Its database may be empty.
func parseName(text string) (name, error) {
	parts := strings.Split(text, ".")
	for i, part := range parts {
		parts[i] = strings.Trim(part, " \t\n`\"")
		if len(parts) > 2 || !plainName.MatchString(parts[i]) {
			return name{}, fmt.Errorf(`the table is %.80q; want "name" or "database.name", of letters, digits, '_' and '-'`, text)
		}
	}
	if len(parts) == 1 {
		return name{table: parts[0]}, nil
	}
	return name{parts[0], parts[1]}, nil
}

const identifier = "(\\w+|`(?:[^`\\\\]|\\\\.)+`)"

// toClause finds the target in a view's definition, as the server prints that.
var toClause = regexp.MustCompile(`^CREATE MATERIALIZED VIEW ` + identifier + `\.` + identifier + ` TO ` + identifier + `\.` + identifier)

var escaped = regexp.MustCompile(`\\(.)`)

func unquote(text string) string {
	return escaped.ReplaceAllString(strings.TrimSuffix(strings.TrimPrefix(text, "`"), "`"), "$1")
}

// targetOf returns the table that a materialized view writes to.
func targetOf(view name, uuid, definition string) name {
	switch match := toClause.FindStringSubmatch(definition); {
	case match != nil:
		return name{unquote(match[3]), unquote(match[4])}
	case strings.Trim(uuid, "0-") == "": // in a database whose engine is Ordinary
		return name{view.database, ".inner." + view.table}
	}
	return name{view.database, ".inner_id." + uuid}
}
