package kqbatch

import (
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"time"
	"unicode"
)

// parse reads text into a field, which is given by its address.
func parse(name, text string, field any) (err error) {
	switch field := field.(type) {
	case *string:
		*field, err = parseString(name, text)
	case *[]string:
		*field = strings.FieldsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(`,[]"'`, r) })
	case *bool:
		*field, err = parseBool(text)
	case *int:
		*field, err = parseInt(name, text)
	case *time.Duration:
		*field, err = time.ParseDuration(squeeze(text))
		if err != nil {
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

func parseString(name, text string) (string, error) {
	switch name {
	case "Offset":
		if strings.ContainsAny(text, "0123456789") {
			_, err := parseOffset(text)
			return text, err
		}
		i, err := choose[int](text, offsetFirst, offsetLast, offsetNone, "earliest", "latest", "error", "oldest", "newest")
		return []string{offsetFirst, offsetLast, offsetNone}[i%3], err
	case "TopicPattern":
		if pattern, err := syntax.Parse(text, syntax.Perl); err == nil { // or Validate says why
			return text, checkLiterals(pattern)
		}
	}
	return text, nil
}

// checkLiterals refuses a pattern that asks for a character which no topic's name has. It would
// match nothing, as one does whose backslashes were doubled for a shell.
func checkLiterals(pattern *syntax.Regexp) error {
	if literal := string(pattern.Rune); pattern.Op == syntax.OpLiteral && !legalName.MatchString(literal) {
		return fmt.Errorf(`no topic's name has %.40q in it; want a regular expression such as events\..*|orders`, literal)
	}
	for _, part := range pattern.Sub {
		if err := checkLiterals(part); err != nil {
			return err
		}
	}
	return nil
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "t", "yes", "y", "on", "1", "enabled", "enable":
		return true, nil
	case "false", "f", "no", "n", "off", "0", "disabled", "disable":
		return false, nil
	}
	return false, errors.New("want true or false")
}

var byteUnits = map[string]int64{"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}

var (
	decimal   = regexp.MustCompile(`^[+-]?\d{0,20}\.?\d{1,20}(e[+-]?\d\d?)?$`) // a decoder of JSON gives 1e+07
	thousands = regexp.MustCompile(`^[1-9]\d{0,2}([.,]\d{3})+$`)
)

func parseInt(name, text string) (int, error) {
	text = strings.ReplaceAll(squeeze(text), "_", "")
	number := text
	scale := int64(1)
	want := "want a whole number"
	switch {
	case name == "MaxRetry":
		if text == "forever" || text == "retryforever" {
			return RetryForever, nil
		}
		want += `, or "forever"`
	case strings.HasSuffix(name, "Bytes"):
		number = strings.TrimRightFunc(text, unicode.IsLetter)
		scale = byteUnits[text[len(number):]]
		want += " of bytes, or a size such as 64MiB"
	case strings.HasSuffix(name, "Interval"):
		want += " of seconds, such as 3 or 3s; " + map[string]string{"FlushInterval": "WithFlushInterval", "RetryInterval": "WithBackoff"}[name] + " can be finer"
		if d, err := time.ParseDuration(text); err == nil {
			number = fmt.Sprint(d.Seconds())
		}
	}
	if thousands.MatchString(number) {
		return 0, errors.New("its separator may mark thousands or a fraction; " + want + ", with none")
	}
	if !decimal.MatchString(number) || scale == 0 {
		return 0, errors.New(want)
	}
	n, _ := new(big.Rat).SetString(number) // exact, where 4.1 × 1e6 in floating point is not whole
	n.Mul(n, big.NewRat(scale, 1))
	whole := new(big.Int).Quo(n.Num(), n.Denom())
	if !n.IsInt() && scale == 1 || whole.BitLen() > 53 {
		return 0, errors.New(want)
	}
	return int(whole.Int64()), nil
}
