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

// existed reports whether IfNotExist has refused the object. A bucket that is closed gives
// the same code, but from NewWriter, so that is never taken for this.
func (u *upload) existed() bool { return gcerrors.Code(u.err) == gcerrors.FailedPrecondition }

// overloaded reports whether the store has asked for fewer requests, beyond its client's own retries.
func overloaded(err error) bool {
	var s3 interface{ ErrorCode() string }
	return gcerrors.Code(err) == gcerrors.ResourceExhausted || errors.As(err, &s3) && s3.ErrorCode() == "SlowDown"
}
