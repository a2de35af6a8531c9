package kqblob

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/klauspost/compress/gzip"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

// JSONLines is whole messages, as a JSON object on each line, with gzip. A key or a value that is
// UTF-8 is a string, and one that is nil is null. Any other is in key_base64 or value_base64 instead.
func JSONLines() Format {
	return JSONLinesWith(func(_ context.Context, m kafka.Message) (jsonMessage, error) { return jsonMessageOf(m), nil })
}

// JSONLinesOf is JSONLines of each value as a T, which unmarshal reads by the rules of kqbatch.Decode.
func JSONLinesOf[T any](unmarshal func([]byte, any) error) Format {
	return jsonFormat(encoder[T](writeJSON[T]).unmarshalled(unmarshal))
}

// JSONLinesWith is JSONLines of the rows that a function makes, by the rules of kqbatch.DecodeWith.
func JSONLinesWith[T any](row func(context.Context, kafka.Message) (T, error)) Format {
	return jsonFormat(encoder[T](writeJSON[T]).converted(row))
}

func jsonFormat(write func(context.Context, io.Writer, []kafka.Message) error) Format {
	return Format{Extension: ".jsonl.gz", ContentType: "application/gzip", Write: write}
}

var compressors = sync.Pool{New: func() any { return gzip.NewWriter(nil) }}

func writeJSON[T any](w io.Writer, rows []kqbatch.Decoded[T]) error {
	compressor := compressors.Get().(*gzip.Writer)
	defer compressors.Put(compressor)
	compressor.Reset(w)
	var (
		line   bytes.Buffer
		failed kqbatch.BatchError
	)
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	for i := range rows {
		line.Reset()
		if err := encoder.Encode(&rows[i].Value); err != nil { // whose text may quote the value
			failed.Add(rows[i].Message, kqbatch.Permanent(fmt.Errorf("kqblob: the row has no JSON form: %T", err)))
		}
		if failed.Err() != nil { // the object will not be stored, and only the other failures are wanted
			continue
		}
		if _, err := compressor.Write(line.Bytes()); err != nil {
			return err
		}
	}
	if failed.Err() != nil {
		return failed.Err()
	}
	return compressor.Close()
}

// A jsonMessage is a stored format: see docs/object-stores.md.
type jsonMessage struct {
	Topic     string     `json:"topic"`
	Partition int        `json:"partition"`
	Offset    int64      `json:"offset"`
	Time      *time.Time `json:"time"`
	jsonPair
	Headers []jsonPair `json:"headers"`
}

type jsonPair struct {
	Key         *string `json:"key"`
	KeyBase64   []byte  `json:"key_base64,omitempty"`
	Value       *string `json:"value"`
	ValueBase64 []byte  `json:"value_base64,omitempty"`
}

func jsonMessageOf(m kafka.Message) jsonMessage {
	row := jsonMessage{Topic: m.Topic, Partition: m.Partition, Offset: m.Offset, jsonPair: pairOf(m.Key, m.Value), Headers: []jsonPair{}}
	if !m.Time.IsZero() && m.Time.Year() <= maxYear {
		row.Time = new(m.Time)
	}
	for _, h := range m.Headers {
		row.Headers = append(row.Headers, pairOf(append([]byte{}, h.Key...), h.Value))
	}
	return row
}

// maxYear is the last that RFC 3339 has. A producer that sends microseconds dates its messages later.
const maxYear = 9999

func pairOf(key, value []byte) (p jsonPair) {
	p.Key, p.KeyBase64 = textOrBytes(key)
	p.Value, p.ValueBase64 = textOrBytes(value)
	return p
}

func textOrBytes(data []byte) (text *string, binary []byte) {
	if data == nil || !utf8.Valid(data) {
		return nil, data
	}
	return new(string(data)), nil
}
