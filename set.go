package kqbatch

import (
	"errors"
	"fmt"
	"math"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// Set sets a field from text, for settings that come from a file, a flag or the environment. In the
// name, case, '_' and '-' make no difference: max_retry, maxRetry and MAX-RETRY are all MaxRetry.
//
// Values are as people type them: "true" or "on", "15s", "64MiB", "by_key", "forever" for MaxRetry,
// and "a, b" for Topics. An empty one sets the default. An unknown name or a bad value changes
// nothing, and the error has the nearest right one.
func (c *Config) Set(name, value string) error {
	field, distance := nearest(name, fieldNames())
	if distance > 0 {
		return fmt.Errorf("kqbatch: %.60q is no setting; the nearest is %s", name, field)
	}
	probe := Config{Topic: "t", Topics: []string{"t"}, Group: "g", MaxBytes: math.MaxInt32} // on which no other field is at fault
	parsed := reflect.ValueOf(&probe).Elem().FieldByName(field)
	if value = strings.TrimSpace(value); value == "" {
		parsed.SetZero()
	} else if err := parse(field, value, parsed.Addr().Interface()); err != nil {
		return fmt.Errorf("kqbatch: %s is %.60q; %w", field, value, err)
	} else if err := probe.Validate(); err != nil {
		return err
	}
	reflect.ValueOf(c).Elem().FieldByName(field).Set(parsed)
	return nil
}

// LoadEnv calls Set for each variable that begins with prefix: with "APP" or "APP_", APP_MAX_RETRY sets
// MaxRetry. It ignores a variable that is empty or names no field, such as APP_BROKERS, unless it is a
// near miss of one. The error names every bad variable, and then nothing is changed.
func (c *Config) LoadEnv(prefix string) error {
	if prefix = strings.TrimRight(strings.TrimSpace(prefix), "_"); prefix == "" {
		return errors.New(`kqbatch: LoadEnv has no prefix; want one such as "APP"`)
	}
	var (
		loaded = *c
		errs   []error
	)
	for _, entry := range slices.Sorted(slices.Values(os.Environ())) {
		variable, value, _ := strings.Cut(entry, "=")
		name, ours := strings.CutPrefix(strings.ToUpper(variable), strings.ToUpper(prefix)+"_")
		if !ours || strings.TrimSpace(value) == "" {
			continue
		}
		// A long name may be two edits off, and a plural is near its singular.
		if field, distance := nearest(strings.Replace(name, "IES", "Y", 1), fieldNames()); distance > min(1+len(field)/9, 2) {
			continue
		}
		if err := loaded.Set(name, value); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", variable, err))
		}
	}
	if errs == nil {
		*c = loaded
	}
	return errors.Join(errs...)
}

func fieldNames() (names []string) {
	for field := range reflect.TypeFor[Config]().Fields() {
		names = append(names, field.Name)
	}
	return names
}

// parse reads text into a field, which is given by its address.
func parse(name, text string, field any) (err error) {
	switch field := field.(type) {
	case *string:
		if *field = text; name == "Offset" {
			i, offsetErr := choose[int](text, offsetFirst, offsetLast, "earliest", "latest", "oldest", "newest")
			*field, err = []string{offsetFirst, offsetLast}[i%2], offsetErr
		}
	case *[]string:
		*field = strings.FieldsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(`,[]"'`, r) })
	case *bool:
		i, boolErr := choose[int](text, "false", "true", "no", "yes", "off", "on", "0", "1")
		*field, err = i%2 == 1, boolErr
	case *int:
		*field, err = parseInt(name, text)
	case *time.Duration:
		if *field, err = time.ParseDuration(squeeze(text)); err != nil {
			err = errors.New("want a number with a unit, such as 500ms, 15s or 5m")
		}
	case *Ordering:
		*field, err = choose[Ordering](text, "unordered", "by_partition", "by_key", "none", "partition", "key")
		*field %= ByKey + 1
	case *BatchBy:
		*field, err = choose[BatchBy](text, "mixed", "per_topic", "per_partition", "none", "topic", "partition")
		*field %= PerPartition + 1
	case *Rebalance:
		*field, err = choose[Rebalance](text, "eager", "cooperative", "server_side")
	}
	return err
}

func choose[T ~int](text string, choices ...string) (T, error) {
	choice, distance := nearest(text, choices)
	if distance > 0 {
		return 0, fmt.Errorf("the nearest is %q, of %s", choice, strings.Join(choices, ", "))
	}
	return T(slices.Index(choices, choice)), nil
}

var byteUnits = map[string]float64{"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}

func parseInt(name, text string) (int, error) {
	text = strings.ReplaceAll(squeeze(text), "_", "")
	number, scale, want := text, 1.0, "want a whole number"
	switch {
	case name == "MaxRetry":
		if want += `, or "forever"`; text == "forever" || text == "retryforever" {
			return RetryForever, nil
		}
	case strings.HasSuffix(name, "Bytes"):
		number = strings.TrimRightFunc(text, unicode.IsLetter)
		if scale, want = byteUnits[text[len(number):]], want+" of bytes, or a size such as 64MiB"; scale == 0 {
			return 0, errors.New(want)
		}
	case strings.HasSuffix(name, "Interval"):
		want += " of seconds, such as 3 or 3s; " + map[string]string{"FlushInterval": "WithFlushInterval", "RetryInterval": "WithBackoff"}[name] + " can be finer"
		if d, err := time.ParseDuration(text); err == nil {
			number = fmt.Sprint(d.Seconds())
		}
	}
	n, err := strconv.ParseFloat(number, 64) // a decoder of JSON gives 1e+07
	if n *= scale; err != nil || n != math.Trunc(n) || math.Abs(n) > 1<<53 {
		return 0, errors.New(want)
	}
	return int(n), nil
}

func squeeze(text string) string { return strings.ToLower(strings.Join(strings.Fields(text), "")) }

// nearest returns the choice that the fewest edits turn text into, and their number.
// Case, spaces, '_' and '-' do not count.
func nearest(text string, choices []string) (best string, distance int) {
	plain := func(s string) string { return strings.NewReplacer("_", "", "-", "").Replace(squeeze(s)) }
	text = plain(text[:min(len(text), 100)])
	distance = math.MaxInt
	for _, choice := range choices {
		if d := edits(text, plain(choice)); d < distance {
			best, distance = choice, d
		}
	}
	return best, distance
}

// edits counts the letters to insert, delete, replace or swap with a neighbour.
func edits(a, b string) int {
	d := make([][]int, len(a)+1)
	for i := range d {
		d[i] = make([]int, len(b)+1)
		for j := range d[i] {
			switch {
			case i == 0 || j == 0:
				d[i][j] = i + j
			case a[i-1] == b[j-1]:
				d[i][j] = d[i-1][j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				d[i][j] = 1 + min(d[i-2][j-2], d[i-1][j], d[i][j-1])
			default:
				d[i][j] = 1 + min(d[i-1][j-1], d[i-1][j], d[i][j-1])
			}
		}
	}
	return d[len(a)][len(b)]
}
