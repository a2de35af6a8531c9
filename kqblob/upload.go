package kqblob

import (
	"context"
	"errors"
	"os"

	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"
)

// An upload streams one object, which appears whole or not at all.
type upload struct {
	writer *blob.Writer
	cancel context.CancelFunc
	file   *os.File // if the bucket is a local folder
	err    error    // the store's first; a Format may have wrapped or dropped it
	closed bool
}

func (s *Sink) begin(ctx context.Context, name string) (_ *upload, err error) {
	u := &upload{}
	ctx, u.cancel = context.WithCancel(ctx)
	options := s.writer
	options.IfNotExist = true
	options.ContentType = s.format.ContentType
	options.DisableContentTypeDetection = true
	options.BeforeWrite = func(as func(any) bool) error {
		as(&u.file)
		if s.writer.BeforeWrite == nil {
			return nil
		}
		return s.writer.BeforeWrite(as)
	}
	u.writer, err = s.bucket.NewWriter(ctx, name, &options)
	if err != nil {
		u.cancel()
		return nil, err
	}
	return u, nil
}

func (u *upload) Write(p []byte) (n int, err error) {
	if u.err == nil {
		n, u.err = u.writer.Write(p)
	}
	return n, u.err
}

// finish stores the object. gocloud does not sync a local file, and the commit that follows would outlast a power cut.
func (u *upload) finish() {
	if u.file != nil {
		u.err = u.file.Sync()
	}
	if u.err == nil {
		u.closed = true
		u.err = u.writer.Close()
	}
}

// abort does nothing after finish. Closing alone would store what has been written so far.
func (u *upload) abort() {
	u.cancel()
	if !u.closed {
		_ = u.writer.Close() // which reports the cancellation
	}
}

// existed reports whether IfNotExist has refused an object. gocloud has the same code for S3's 409,
// which says only that another write is under way, and for whatever else a store calls a precondition.
// So the store is asked, if the sink has the right to.
func (s *Sink) existed(ctx context.Context, name string, err error) bool {
	if gcerrors.Code(err) != gcerrors.FailedPrecondition || s3Code(err) == "ConditionalRequestConflict" {
		return false
	}
	exists, err := s.bucket.Exists(ctx, name)
	return exists || gcerrors.Code(err) == gcerrors.PermissionDenied
}

func s3Code(err error) string {
	var s3 interface{ ErrorCode() string }
	if errors.As(err, &s3) {
		return s3.ErrorCode()
	}
	return ""
}

// overloaded reports whether the store has asked for fewer requests, beyond its client's own retries.
func overloaded(err error) bool {
	return gcerrors.Code(err) == gcerrors.ResourceExhausted || s3Code(err) == "SlowDown"
}
