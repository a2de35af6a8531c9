package kqblob

import (
	"context"
	"errors"
	"fmt"
	"io"
	"reflect"

	"github.com/parquet-go/parquet-go"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

// Parquet is whole messages, as Parquet with Snappy. Keys, values and headers are binary, and null where they are nil.
func Parquet() Format {
	return ParquetWith(func(_ context.Context, m kafka.Message) (parquetMessage, error) { return parquetMessageOf(m), nil })
}

// ParquetOf is Parquet of each value as a T, which unmarshal reads by the rules of kqbatch.Decode.
// T is a struct, whose tags are those of parquet-go. A tombstone has no row: see ParquetWith.
func ParquetOf[T any](unmarshal func([]byte, any) error, opts ...parquet.WriterOption) Format {
	return parquetFormat(parquetEncoder[T](opts).unmarshalled(unmarshal))
}

// ParquetWith is Parquet of the rows that a function makes, by the rules of kqbatch.DecodeWith.
func ParquetWith[T any](row func(context.Context, kafka.Message) (T, error), opts ...parquet.WriterOption) Format {
	return parquetFormat(parquetEncoder[T](opts).converted(row))
}

func parquetFormat(write func(context.Context, io.Writer, []kafka.Message) error) Format {
	return Format{Extension: ".parquet", ContentType: "application/vnd.apache.parquet", Write: write}
}

var errNilRow = kqbatch.Permanent(errors.New("kqblob: the row is nil, as that of a tombstone is, and Parquet has no such row; make one in ParquetWith"))

func parquetEncoder[T any](opts []parquet.WriterOption) encoder[T] {
	opts = append([]parquet.WriterOption{parquet.Compression(&parquet.Snappy)}, opts...)
	return func(w io.Writer, decoded []kqbatch.Decoded[T]) error {
		writer, err := newParquetWriter[T](w, opts)
		if err != nil {
			return err
		}
		var failed kqbatch.BatchError
		rows := make([]T, len(decoded))
		pointers := reflect.TypeFor[T]().Kind() == reflect.Pointer
		for i := range decoded {
			rows[i] = decoded[i].Value
			if pointers && reflect.ValueOf(rows[i]).IsNil() {
				failed.Add(decoded[i].Message, errNilRow)
			}
		}
		if failed.Err() != nil {
			return failed.Err()
		}
		if err := writeRows(writer, rows); err != nil {
			return blameRows(err, decoded, opts)
		}
		return writer.Close()
	}
}

// newParquetWriter turns parquet-go's panic, for a type that it has no schema for, into a stop.
func newParquetWriter[T any](w io.Writer, opts []parquet.WriterOption) (_ *parquet.GenericWriter[T], err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = kqbatch.Fatal(fmt.Errorf("kqblob: %v is no row of Parquet; want a struct: %v", reflect.TypeFor[T](), cause))
		}
	}()
	return parquet.NewGenericWriter[T](w, opts...), nil
}

var errBadRow = errors.New("kqblob: Parquet refuses a field of the row, such as bytes of the wrong length")

// writeRows turns the panic for a value that does not fit its column into errBadRow. The panic may quote the value.
func writeRows[T any](writer *parquet.GenericWriter[T], rows []T) (err error) {
	defer func() {
		if recover() != nil {
			err = errBadRow
		}
	}()
	_, err = writer.Write(rows)
	return err
}

// blameRows returns the rows that cannot be written alone, or else err.
func blameRows[T any](err error, decoded []kqbatch.Decoded[T], opts []parquet.WriterOption) error {
	var failed kqbatch.BatchError
	trial := parquet.NewGenericWriter[T](io.Discard, opts...)
	for _, d := range decoded {
		if writeRows(trial, []T{d.Value}) != nil {
			failed.Add(d.Message, kqbatch.Permanent(errBadRow))
			trial = parquet.NewGenericWriter[T](io.Discard, opts...)
		}
	}
	if failed.Err() == nil {
		return err
	}
	return failed.Err()
}

// A parquetMessage is a stored format: see docs/object-stores.md.
type parquetMessage struct {
	Topic     string          `parquet:"topic,dict"`
	Partition int32           `parquet:"partition"`
	Offset    int64           `parquet:"offset,delta"`
	Time      int64           `parquet:"time,optional,timestamp(millisecond)"` // 0 is null
	Key       []byte          `parquet:"key,optional"`
	Value     []byte          `parquet:"value,optional"`
	Headers   []parquetHeader `parquet:"headers,list"`
}

type parquetHeader struct {
	Key   []byte `parquet:"key"` // Kafka does not check that it is text
	Value []byte `parquet:"value,optional"`
}

func parquetMessageOf(m kafka.Message) parquetMessage {
	row := parquetMessage{Topic: m.Topic, Partition: int32(m.Partition), Offset: m.Offset, Key: m.Key, Value: m.Value}
	if !m.Time.IsZero() {
		row.Time = m.Time.UnixMilli()
	}
	for _, h := range m.Headers {
		row.Headers = append(row.Headers, parquetHeader{[]byte(h.Key), h.Value})
	}
	return row
}
