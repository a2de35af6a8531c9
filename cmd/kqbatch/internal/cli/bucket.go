package cli

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"gocloud.dev/blob"
	"gocloud.dev/blob/fileblob"
	"gocloud.dev/gcerrors"
)

// openBucket opens a folder or a URL, and checks that it is there.
func openBucket(ctx context.Context, place string, timeout time.Duration) (*blob.Bucket, error) {
	address, err := bucketURL(strings.TrimSpace(place))
	if err != nil {
		return nil, usage(bucketError(place, "cannot open", err))
	}
	bucket, err := blob.OpenBucket(ctx, address)
	if err != nil {
		return nil, usage(bucketError(place, "cannot open", err))
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// A login may have the right to write and not to list. Then the first write tells.
	if _, _, err := bucket.ListPage(ctx, blob.FirstPageToken, 1, nil); err != nil && !mayNotList(err) {
		_ = bucket.Close() // nothing was written
		return nil, bucketError(place, "cannot open", err)
	}
	return bucket, nil
}

// mayNotList leaves out S3's answers to a wrong key, which have the same status.
func mayNotList(err error) bool {
	var s3 interface{ ErrorCode() string }
	if errors.As(err, &s3) {
		return s3.ErrorCode() == "AccessDenied"
	}
	return gcerrors.Code(err) == gcerrors.PermissionDenied
}

// bucketURL has a folder get its files by a rename within it, and with no others beside them.
func bucketURL(place string) (string, error) {
	if place == "" {
		return "", errors.New("want a folder or a URL")
	}
	if !strings.Contains(place, "://") {
		folder, err := filepath.Abs(place)
		if err != nil {
			return "", err
		}
		place = (&url.URL{Scheme: fileblob.Scheme, Path: filepath.ToSlash(folder)}).String()
	}
	u, err := url.Parse(place)
	if err != nil {
		return "", errors.Unwrap(err)
	}
	query := u.Query()
	switch path := strings.Trim(u.Path, "/"); {
	case u.Scheme == fileblob.Scheme && u.Host != "" && u.Host != ".":
		return "", errors.New("a file URL has three slashes, as in file:///data")
	case u.Scheme == fileblob.Scheme:
		query.Set("no_tmp_dir", "true")
		query.Set("metadata", "skip")
	case path != "": // gocloud would ignore it, and write to the top of the bucket
		query.Set("prefix", path+"/"+query.Get("prefix"))
		u.Path = ""
	}
	if prefix := query.Get("prefix"); prefix != "" {
		query.Set("prefix", strings.TrimSuffix(prefix, "/")+"/")
	}
	u.RawQuery = query.Encode()
	return u.String(), nil
}

// bucketError leaves out the user and the query of each URL, which may hold a key.
func bucketError(place, what string, err error) error {
	return errors.New(urlSecrets.ReplaceAllString(fmt.Sprintf("%s the bucket %s: %v", what, strings.TrimSpace(place), err), "$1$2"))
}

var urlSecrets = regexp.MustCompile(`(://)(?:[^\s/]*@)?([^\s?]*)(?:\?[^\s"]*[^\s":])?`)
