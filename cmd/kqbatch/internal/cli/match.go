package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"
	"gocloud.dev/blob"

	"github.com/kqbatch/kqbatch/kqblob"
)

// An archive is exact only while its group, its bucket and its format stay together. This file notices when they have not.

var formats = map[string]kqblob.Format{"parquet": kqblob.Parquet(), "jsonl": kqblob.JSONLines()}

// storedFormat returns the format of a topic's first file, or "" if it has none.
func storedFormat(ctx context.Context, bucket *blob.Bucket, topic string) (string, error) {
	for list := bucket.List(&blob.ListOptions{Prefix: topic + "/"}); ; {
		object, err := list.Next(ctx)
		if errors.Is(err, io.EOF) {
			return "", nil
		}
		if err != nil {
			return "", err
		}
		for name, format := range formats {
			if strings.HasSuffix(object.Key, format.Extension) {
				return name, nil
			}
		}
	}
}

// checkMatch returns an error if going on would write messages twice, or leave some out. A login that may not list cannot tell.
func (a *archiveCommand) checkMatch(ctx context.Context, c *connection, bucket *blob.Bucket, group, topic string, starts kadm.ListedOffsets) error {
	// A commit comes before each file, and one that has moved comes after it. So with a look on
	// either side of the commits, another process of this archive cannot cause a false alarm.
	before, beforeErr := storedFormat(ctx, bucket, topic)
	commits, err := c.commits(ctx, group)
	after, afterErr := storedFormat(ctx, bucket, topic)
	if err != nil {
		return err
	}
	if err := errors.Join(beforeErr, afterErr); mayNotList(err) {
		return nil
	} else if err != nil {
		return bucketError(a.To, "cannot list", err)
	}
	moved := false
	for partition, commit := range commits[topic] {
		moved = moved || commit.At > starts[topic][partition].Offset
	}
	var fault string
	switch {
	case before != "" && len(commits[topic]) == 0:
		fault = "the bucket has files of %q, and the group has no commit for it, so its messages would be written again. Use the group that wrote them, or another place"
	case after == "" && moved:
		fault = "the group has committed messages of %q, and the bucket has no file of it, so those would be left out. Use a new group"
	case after != "" && after != a.Format:
		fault = "the files of %q are " + after + ", and in another format a batch could be written twice. Use --format " + after
	default:
		return nil
	}
	return usage(fmt.Errorf(fault+"; or add --force", topic))
}
