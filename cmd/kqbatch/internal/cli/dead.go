package cli

import (
	"cmp"
	"context"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/letter"
)

type deadCommand struct {
	Topic   string `arg:"" help:"The dead-letter topic. Reading it commits nothing."`
	Group   string `placeholder:"NAME" help:"Only the letters that this group gave up on, and those that name no group."`
	Summary bool   `xor:"form" help:"Count the letters by topic, group and error. Errors that differ only in numbers count as one."`
	Values  bool   `xor:"form" help:"Show keys and values, which may be private."`
}

// A letterReport has no topic if its record is no dead letter.
type letterReport struct {
	FailedAt        time.Time `json:"failed_at"`
	LetterPartition int       `json:"letter_partition"`
	LetterOffset    int64     `json:"letter_offset"`
	Group           string    `json:"group"`
	Topic           string    `json:"topic"`
	Partition       int       `json:"partition"`
	Offset          int64     `json:"offset"`
	Attempts        int       `json:"attempts"`
	Error           string    `json:"error"`
}

func reportOf(stored kafka.Message) letterReport {
	r := letterReport{FailedAt: stored.Time.UTC(), LetterPartition: stored.Partition, LetterOffset: stored.Offset, Partition: -1, Offset: -1}
	l, err := letter.Decode(stored)
	if err != nil {
		r.Error = "the record is no dead letter: " + err.Error()
		return r
	}
	r.Group = l.Group
	r.Topic = l.Message.Topic
	r.Partition = l.Message.Partition
	r.Offset = l.Message.Offset
	r.Attempts = l.Attempts
	r.Error = l.Error
	return r
}

func (d *deadCommand) Run(ctx context.Context, c *connection, out *output) error {
	switch {
	case d.Summary:
		return d.summarize(ctx, c, out)
	case out.json:
		return d.each(ctx, c, func(r letterReport, stored kafka.Message) error {
			if d.Values {
				return out.printJSON(withValues(r, stored))
			}
			return out.printJSON(r)
		})
	}
	return d.list(ctx, c, out)
}

func (d *deadCommand) each(ctx context.Context, c *connection, see func(letterReport, kafka.Message) error) error {
	group := strings.TrimSpace(d.Group)
	return c.readAll(ctx, strings.TrimSpace(d.Topic), func(stored kafka.Message) error {
		r := reportOf(stored)
		if group != "" && r.Group != "" && r.Group != group {
			return nil
		}
		return see(r, stored)
	})
}

func (d *deadCommand) list(ctx context.Context, c *connection, out *output) error {
	headings := "FAILED GROUP TOPIC PARTITION OFFSET ATTEMPTS ERROR"
	if d.Values {
		headings += " KEY VALUE"
	}
	t := out.table(headings)
	err := d.each(ctx, c, func(r letterReport, stored kafka.Message) error {
		cells := []string{r.FailedAt.Format(time.RFC3339), r.Group, r.Topic, number(r.Partition), number(r.Offset), number(r.Attempts), r.Error}
		if d.Values {
			cells = append(cells, string(stored.Key), string(stored.Value))
		}
		return t.add(cells...)
	})
	if err != nil && t.rows == 0 {
		return err
	}
	return cmp.Or(err, t.flush())
}

// A letterWithValues has each as kqblob's JSON does: null, a string, or else in base64.
type letterWithValues struct {
	letterReport
	Key         *string `json:"key"`
	KeyBase64   []byte  `json:"key_base64,omitempty"`
	Value       *string `json:"value"`
	ValueBase64 []byte  `json:"value_base64,omitempty"`
}

func withValues(r letterReport, stored kafka.Message) letterWithValues {
	split := func(data []byte) (text *string, binary []byte) {
		if data == nil || !utf8.Valid(data) {
			return nil, data
		}
		return new(string(data)), nil
	}
	l := letterWithValues{letterReport: r}
	l.Key, l.KeyBase64 = split(stored.Key)
	l.Value, l.ValueBase64 = split(stored.Value)
	return l
}

type errorSummary struct {
	Count int       `json:"count"`
	First time.Time `json:"first"`
	Last  time.Time `json:"last"`
	Group string    `json:"group"`
	Topic string    `json:"topic"`
	Error string    `json:"error"` // with # for its numbers, if they differ
}

// numbers matches a number, or a long id in hexadecimal.
var numbers = regexp.MustCompile(`\b([0-9a-fA-F-]{8,}|\d+)\b`)

func (d *deadCommand) summarize(ctx context.Context, c *connection, out *output) error {
	kinds := map[[3]string]*errorSummary{}
	err := d.each(ctx, c, func(r letterReport, _ kafka.Message) error {
		pattern := numbers.ReplaceAllString(r.Error, "#")
		kind := [3]string{r.Group, r.Topic, pattern}
		s := kinds[kind]
		if s == nil {
			s = &errorSummary{First: r.FailedAt, Last: r.FailedAt, Group: r.Group, Topic: r.Topic, Error: r.Error}
			kinds[kind] = s
		}
		s.Count++
		if s.Error != r.Error {
			s.Error = pattern
		}
		if r.FailedAt.Before(s.First) {
			s.First = r.FailedAt
		}
		if r.FailedAt.After(s.Last) {
			s.Last = r.FailedAt
		}
		return nil
	})
	if err != nil {
		return err
	}
	summaries := slices.SortedFunc(maps.Values(kinds), func(a, b *errorSummary) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Error, b.Error), cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Group, b.Group))
	})
	return printSummaries(out, summaries)
}

func printSummaries(out *output, summaries []*errorSummary) (err error) {
	if out.json {
		for _, s := range summaries {
			err = cmp.Or(err, out.printJSON(s))
		}
		return err
	}
	t := out.table("COUNT FIRST LAST GROUP TOPIC ERROR")
	for _, s := range summaries {
		err = cmp.Or(err, t.add(number(s.Count), s.First.Format(time.RFC3339), s.Last.Format(time.RFC3339), s.Group, s.Topic, s.Error))
	}
	return cmp.Or(err, t.flush())
}
