package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// An output prints what came from Kafka so that no terminal acts on it.
type output struct {
	stdout, stderr io.Writer
	json           bool
}

// printJSON writes one line. Package json leaves DEL, the C1 controls and the like as they are.
func (o *output) printJSON(v any) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	var line strings.Builder
	for _, r := range string(data) {
		if unicode.IsPrint(r) {
			line.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&line, `\u%04x`, unit)
		}
	}
	_, err = fmt.Fprintln(o.stdout, line.String())
	return err
}

// escape writes what cannot be printed as Go would, such as \n or \x1b.
func escape(text string) string {
	var escaped strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		char := text[:size]
		text = text[size:]
		if r == utf8.RuneError || !unicode.IsPrint(r) {
			char = strings.Trim(strconv.Quote(char), `"`)
		}
		escaped.WriteString(char)
	}
	return escaped.String()
}

// alignedRows is how many rows a table holds back, to line them up.
const alignedRows = 10_000

type table struct {
	writer *tabwriter.Writer
	rows   int
}

func (o *output) table(headings string) *table {
	t := &table{writer: tabwriter.NewWriter(o.stdout, 0, 0, 2, ' ', 0)}
	fmt.Fprintln(t.writer, strings.ReplaceAll(headings, " ", "\t"))
	return t
}

// add prints an empty cell as "-".
func (t *table) add(cells ...string) error {
	for i, cell := range cells {
		cells[i] = escape(cell)
		if cell == "" {
			cells[i] = "-"
		}
	}
	if _, err := fmt.Fprintln(t.writer, strings.Join(cells, "\t")); err != nil {
		return err
	}
	t.rows++
	if t.rows%alignedRows == 0 {
		return t.flush()
	}
	return nil
}

func (t *table) flush() error { return t.writer.Flush() }

// number returns "" for a negative one, which stands for none.
func number[T int | int32 | int64](n T) string {
	if n < 0 {
		return ""
	}
	return strconv.FormatInt(int64(n), 10)
}
