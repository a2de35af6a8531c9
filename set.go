package kqbatch

import (
	"fmt"
	"math"
	"reflect"
	"regexp"
	"strings"
)

// Set sets a field from text, for settings that come from a file, a flag or the environment. In the
// name, case, '_', '.' and '-' make no difference: max_retry, maxRetry and MAX-RETRY are all MaxRetry.
// read_committed and isolation_level set ReadUncommitted.
//
// Values are as people type them: "true" or "on", "15s", "64MiB", "by_key", "forever" for MaxRetry,
// and "a, b" for Topics. Quotes around one, and a " # comment" after it, are left out; but Group refuses
// them, because another name is another group. An empty value sets the default. An unknown name or
// a bad value changes nothing, and the error has the nearest right one.
func (c *Config) Set(name, value string) error {
	if read, ok := isolationNames[bare(name)]; ok {
		return c.setIsolation(name, unwrap(value), read)
	}
	field, distance := nearest(name, fieldNames())
	if distance > 0 {
		if meant, ok := meaning(name); ok {
			field = meant.field
		}
		return fmt.Errorf("kqbatch: %.60q is no setting; the nearest is %s", name, field)
	}
	text := unwrap(value)
	if field == "Group" && unreadByShell.MatchString(strings.TrimSpace(value)) {
		return fmt.Errorf("kqbatch: Group is %+.60q, with quotes, a comment, a variable or a stray character; want the name alone. If the group has committed under the whole text, set that in code", value)
	}
	probe := Config{TopicPattern: "t", Group: "g", MaxBytes: math.MaxInt32} // on which no other field is at fault
	parsed := reflect.ValueOf(&probe).Elem().FieldByName(field)
	parsed.SetZero()
	if text != "" {
		if err := parse(field, text, parsed.Addr().Interface()); err != nil {
			return fmt.Errorf("kqbatch: %s is %.60q; %w", field, text, err)
		}
		if err := probe.Validate(); err != nil {
			return err
		}
	}
	reflect.ValueOf(c).Elem().FieldByName(field).Set(parsed)
	return nil
}

// isolationNames has the other names of ReadUncommitted, and what reads their values.
var isolationNames = map[string]func(text string) (uncommitted bool, err error){
	"readcommitted": func(text string) (bool, error) {
		committed, err := parseBool(text)
		return !committed, err
	},
	"isolationlevel": func(text string) (bool, error) {
		level, err := choose[int](text, "read_committed", "read_uncommitted")
		return level == 1, err
	},
}

func (c *Config) setIsolation(name, text string, read func(string) (bool, error)) error {
	if text == "" {
		c.ReadUncommitted = false
		return nil
	}
	uncommitted, err := read(text)
	if err != nil {
		return fmt.Errorf("kqbatch: %s is %.60q; %w", name, text, err)
	}
	c.ReadUncommitted = uncommitted
	return nil
}

// unreadByShell matches what is far likelier a mistake in a file than part of a group's name.
// Event Hubs has a group named $Default.
var unreadByShell = regexp.MustCompile("[\"'`“”‘’\\\\\\pZ\\pC]|\\$[{(]|\\$[A-Z_]{2}|^#")

var comment = regexp.MustCompile(`(\s#|^#\s).*`)

// unwrap returns a value without what a shell would have removed. Docker and systemd read their
// files with no shell.
func unwrap(value string) string {
	text := strings.TrimSpace(comment.ReplaceAllString(value, ""))
	for _, quotes := range [][2]string{{`"`, `"`}, {`'`, `'`}, {"“", "”"}, {"‘", "’"}} {
		if inner, opened := strings.CutPrefix(text, quotes[0]); opened {
			return strings.TrimSpace(strings.TrimSuffix(inner, quotes[1]))
		}
	}
	return text
}

func fieldNames() (names []string) {
	for field := range reflect.TypeFor[Config]().Fields() {
		names = append(names, field.Name)
	}
	return names
}
