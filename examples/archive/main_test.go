//go:build unix

package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gocloud.dev/blob"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqblob"
	"github.com/kqbatch/kqbatch/kqtest"
	"github.com/kqbatch/kqbatch/test/rig"
)

var (
	messages = flag.Int("messages", 30_000, "messages to produce")
	kills    = flag.Int("kills", 5, "consumer SIGKILLs; the sink gets a fifth as many")
)

func TestMain(m *testing.M) {
	if os.Getenv(rig.AsCommand) != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func open(t *testing.T, s3 *rig.Server) *blob.Bucket {
	for _, variable := range rig.S3Env {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	bucket, err := blob.OpenBucket(t.Context(), rig.BucketURL(s3))
	require.NoError(t, err)
	return bucket
}

// download copies every object to a new folder.
func download(t *testing.T, bucket *blob.Bucket) (dir string, objects int) {
	dir = t.TempDir()
	for list := bucket.List(nil); ; objects++ {
		object, err := list.Next(t.Context())
		if errors.Is(err, io.EOF) {
			return dir, objects
		}
		require.NoError(t, err)
		data, err := bucket.ReadAll(t.Context(), object.Key)
		require.NoError(t, err)
		path := filepath.Join(dir, object.Key)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, data, 0o600))
	}
}

func TestEachMessageIsThereOnceAfterKills(t *testing.T) {
	s3 := rig.Serve(t, rig.S3)
	cluster := rig.New(t)
	topic := cluster.Topic(6)
	rig.Ordeal{
		Topic: topic, Group: topic, Messages: *messages, Kills: *kills, Freeze: 9 * time.Second, Sink: s3, SinkKills: *kills / 5,
		Value: func(i int) []byte { return fmt.Appendf(nil, "%0100d", i) },
		Command: func(instance string) *exec.Cmd {
			cmd := exec.Command(os.Args[0])
			cmd.Env = append([]string{"APP_BROKERS=" + cluster.Addrs[0], "APP_TOPIC=" + topic, "APP_GROUP=" + topic, "APP_BUCKET=" + rig.BucketURL(s3),
				"APP_INSTANCE_ID=" + instance, "APP_FLUSH_INTERVAL=1", "APP_CHUNK_SIZE=1000", "APP_SESSION_TIMEOUT=6s", "APP_RETRY_INTERVAL=1"}, rig.S3Env...)
			return cmd
		},
	}.Run(t, cluster)
	dir, objects := download(t, open(t, s3))
	counts := rig.DuckDB(t, dir, `SELECT count(*), count(DISTINCT key), count(*) FILTER (decode(value)::BIGINT = decode(key)::BIGINT AND dt IS NOT NULL AND hour IS NOT NULL)
		FROM read_parquet('**/*', hive_partitioning = true)`)
	t.Logf("%d objects; rows, distinct keys and right values: %s", objects, counts)
	assert.Equal(t, fmt.Sprintf("[(%d, %[1]d, %[1]d)]", *messages), counts)
}

func TestOnlyAnObjectThatIsThereCountsAsWritten(t *testing.T) {
	for _, tc := range []struct {
		put, head int
		code      string
		written   bool
	}{
		{http.StatusConflict, http.StatusForbidden, "ConditionalRequestConflict", false},
		{http.StatusPreconditionFailed, http.StatusNotFound, "PreconditionFailed", false},
		{http.StatusPreconditionFailed, http.StatusOK, "PreconditionFailed", true},
		{http.StatusPreconditionFailed, http.StatusForbidden, "PreconditionFailed", true},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodHead {
				w.WriteHeader(tc.head)
				return
			}
			w.WriteHeader(tc.put)
			fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", tc.code)
		}))
		sink := kqblob.New(open(t, &rig.Server{Addr: server.Listener.Addr().String()}), kqblob.Parquet())
		kqtest.Run(t, kqbatch.Config{Repeatable: true}, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
			assert.Equal(t, tc.written, sink.ProcessBatch(ctx, msgs) == nil, "%+v", tc)
			return nil
		}), []kafka.Message{{}})
		server.Close()
	}
}

func TestOnS3(t *testing.T) {
	s3 := rig.Serve(t, rig.S3)
	t.Run("another reader gets the messages back exactly", func(t *testing.T) { readBack(t, blob.PrefixedBucket(open(t, s3), "exact/")) })
	t.Run("an upload in parts is whole or absent, and is not replaced", func(t *testing.T) { uploadInParts(t, blob.PrefixedBucket(open(t, s3), "parts/")) })
}

func readBack(t *testing.T, bucket *blob.Bucket) {
	cfg := kqbatch.Config{Repeatable: true}
	msgs := []kafka.Message{
		{Key: []byte("k"), Value: []byte{0xff, 0}, Headers: []kafka.Header{{Key: "a", Value: []byte{}}, {Key: "a"}}},
		{Key: []byte{}},
		{Value: []byte{}},
	}
	who := kqblob.WithFolders(func(kafka.Message) ([]kqblob.Folder, error) {
		return []kqblob.Folder{{Key: "who", Value: "../é 100%.."}}, nil
	})
	for _, format := range []kqblob.Format{kqblob.Parquet(), kqblob.JSONLines()} {
		require.NoError(t, kqtest.Run(t, cfg, kqblob.New(bucket, format, who), msgs).Err)
	}
	dir, _ := download(t, bucket)
	assert.Equal(t, `[(b'k', b'\xff\x00', [{'key': b'a', 'value': b''}, {'key': b'a', 'value': None}], '../é 100%..'), (b'', None, [], '../é 100%..'), (None, b'', [], '../é 100%..')]`,
		rig.DuckDB(t, dir, `SELECT key, value, headers, who FROM read_parquet('**/*.parquet', hive_partitioning = true) ORDER BY "offset"`))
	assert.Equal(t, `[('k', b'\xff\x00'), ('', None), (None, b'')]`,
		rig.DuckDB(t, dir, `SELECT key, coalesce(encode(value), from_base64(value_base64)) FROM '**/*.jsonl.gz' ORDER BY "offset"`))
}

func uploadInParts(t *testing.T, bucket *blob.Bucket) {
	const size = 20 << 20
	var tries byte
	sink := kqblob.New(bucket, kqblob.Format{Write: func(_ context.Context, w io.Writer, _ []kafka.Message) error {
		tries++
		_, err := io.CopyN(w, rand.NewChaCha8([32]byte{tries}), size+int64(tries))
		if tries == 1 {
			return assert.AnError
		}
		return err
	}})
	kqtest.Run(t, kqbatch.Config{Repeatable: true, ProcessTimeout: time.Minute}, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		if tries == 0 { // three calls, of which none is a Repeat
			assert.ErrorIs(t, sink.ProcessBatch(ctx, msgs), assert.AnError)
			assert.NoError(t, sink.ProcessBatch(ctx, msgs))
			assert.NoError(t, sink.ProcessBatch(ctx, msgs))
		}
		return nil
	}), []kafka.Message{{}})
	objects, _, err := bucket.ListPage(t.Context(), blob.FirstPageToken, 10, nil)
	require.NoError(t, err)
	require.Len(t, objects, 1)
	assert.EqualValues(t, size+2, objects[0].Size)
}
