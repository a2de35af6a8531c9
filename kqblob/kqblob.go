// Package kqblob writes each batch of a Repeatable consumer to an object store, exactly once:
// to S3, GCS, Azure or a local folder, through gocloud.dev/blob.
//
// An object is named by its batch, and is written only if it does not exist. So a batch
// that comes again finds its object, and changes nothing. docs/object-stores.md is the manual.
package kqblob

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/segmentio/kafka-go"
	"gocloud.dev/blob"

	"github.com/kqbatch/kqbatch"
)

// A Format turns messages into the bytes of an object.
type Format struct {
	// Extension ends each object's name, as in ".parquet".
	Extension, ContentType string
	// Write answers as a processor does. If it returns an error, nothing of what it wrote is stored.
	Write func(context.Context, io.Writer, []kafka.Message) error
}

// A Sink is a kqbatch.BatchProcessor. It is safe for concurrent use.
type Sink struct {
	bucket  *blob.Bucket
	format  Format
	folders func(kafka.Message) ([]Folder, error) // nil for the hour of the batch
	writer  blob.WriterOptions
}

// An Option configures a Sink.
type Option func(*Sink)

// WithWriterOptions sets what each object is written with, such as its encryption. The sink
// sets ContentType and IfNotExist itself.
func WithWriterOptions(options blob.WriterOptions) Option {
	return func(s *Sink) { s.writer = options }
}

// New returns a sink that writes each batch to TOPIC/dt=DAY/hour=HOUR/PARTITION-OFFSET-ID.EXTENSION, by
// the time at which the batch was cut, in UTC. It does no I/O. The caller closes the bucket.
func New(bucket *blob.Bucket, format Format, opts ...Option) *Sink {
	s := &Sink{bucket: bucket, format: format}
	for _, opt := range opts {
		opt(s)
	}
	return s
}

// ProcessBatch implements kqbatch.BatchProcessor.
//
// A batch that has several objects may be written in part. Each object is whole, and is not
// written again, so the messages that fail in one do not keep the others waiting.
func (s *Sink) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	batch, ok := kqbatch.BatchOf(ctx)
	switch {
	case !ok:
		return kqbatch.Fatal(errors.New("kqblob: a replay would write the same messages under other names; set Config.Repeatable"))
	case s.bucket == nil || s.format.Write == nil:
		return kqbatch.Fatal(errors.New("kqblob: New wants a bucket, and a Format such as kqblob.Parquet()"))
	}
	objects, err := s.objectsOf(batch, msgs)
	if err != nil {
		return err
	}
	var failed kqbatch.BatchError
	for _, o := range objects {
		err := s.store(ctx, o, batch.Repeat)
		each, named := kqbatch.ErrorsOf(err, o.msgs)
		if !named && (len(objects) == 1 || !kqbatch.IsPermanent(err)) {
			return err
		}
		for i, m := range o.msgs {
			if named {
				failed.Add(m, each[i])
			} else { // it is only this object's messages that cannot be written
				failed.Add(m, err)
			}
		}
	}
	return failed.Err()
}

// store writes an object, unless it exists.
func (s *Sink) store(ctx context.Context, o object, repeat bool) error {
	// Asking saves the upload, and covers a store that ignores IfNotExist. It takes a right
	// that the sink may not have, so its error does not count.
	if repeat {
		if exists, _ := s.bucket.Exists(ctx, o.name); exists {
			return nil
		}
	}
	u, err := s.begin(ctx, o.name)
	if err != nil {
		return storeError(o.name, err)
	}
	defer u.abort()
	formatErr := s.format.Write(ctx, u, o.msgs)
	each, named := kqbatch.ErrorsOf(formatErr, o.msgs)
	encoded := named && cmp.Or(each...) == nil
	if u.err == nil && encoded {
		u.finish()
		formatErr = nil
	}
	switch {
	case s.existed(ctx, o.name, u.err):
		return nil
	case u.err != nil:
		return storeError(o.name, u.err)
	}
	return formatErr
}

func storeError(name string, err error) error {
	wrapped := fmt.Errorf("kqblob: writing %s: %w", name, err)
	if overloaded(err) {
		return kqbatch.Throttled(wrapped, 0)
	}
	return wrapped
}
