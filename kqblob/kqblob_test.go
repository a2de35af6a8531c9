package kqblob

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/parquet-go/parquet-go"
	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gocloud.dev/blob"
	"gocloud.dev/blob/fileblob"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqtest"
)

var repeatable = kqbatch.Config{Topic: "orders", Repeatable: true}

// A folder is a bucket on disk.
type folder struct {
	*blob.Bucket
	files fs.FS
}

func newFolder(t *testing.T) folder {
	dir := t.TempDir()
	bucket, err := fileblob.OpenBucket(dir, &fileblob.Options{NoTempDir: true, Metadata: fileblob.MetadataDontWrite})
	require.NoError(t, err)
	return folder{bucket, os.DirFS(dir)}
}

func (f folder) names(t *testing.T) (names []string) {
	require.NoError(t, fs.WalkDir(f.files, ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			names = append(names, path)
		}
		return err
	}))
	return names
}

func (f folder) only(t *testing.T) []byte {
	names := f.names(t)
	require.Len(t, names, 1)
	data, err := fs.ReadFile(f.files, names[0])
	require.NoError(t, err)
	return data
}

func (f folder) lines(t *testing.T) string {
	reader, err := gzip.NewReader(bytes.NewReader(f.only(t)))
	require.NoError(t, err)
	text, err := io.ReadAll(reader)
	require.NoError(t, err)
	return string(text)
}

func rowsOf[T any](t *testing.T, f folder) []T {
	data := f.only(t)
	rows, err := parquet.Read[T](bytes.NewReader(data), int64(len(data)))
	require.NoError(t, err)
	return rows
}

func values(texts ...string) (msgs []kafka.Message) {
	for _, text := range texts {
		msgs = append(msgs, kafka.Message{Value: []byte(text)})
	}
	return msgs
}

func failedOffsets(result kqtest.Result) (offsets []int64) {
	for _, f := range result.Failed {
		offsets = append(offsets, f.Message.Offset)
	}
	return offsets
}

func raw(write func(io.Writer) error) Format {
	return Format{Extension: "txt", Write: func(_ context.Context, w io.Writer, _ []kafka.Message) error { return write(w) }}
}

func TestTheNameOfAnObjectIsAStoredFormat(t *testing.T) {
	batch := kqbatch.BatchInfo{ID: "0000000000000abc-100-300", Topic: "orders", Partition: 7, From: 100, Time: time.Date(2026, 1, 31, 23, 59, 0, 0, time.FixedZone("", -3600))}
	objects, err := New(nil, Parquet()).objectsOf(batch, nil)
	require.NoError(t, err)
	assert.Equal(t, "orders/dt=2026-02-01/hour=00/00007-0000000000000000100-0000000000000abc-100-300.parquet", objects[0].name)

	byValue := WithFolders(func(m kafka.Message) ([]Folder, error) { return []Folder{{"who", string(m.Value)}}, nil })
	objects, err = New(nil, Parquet(), byValue).objectsOf(batch, values("acme", "ACME"))
	require.NoError(t, err)
	assert.Equal(t, "orders/who=acme/00007-0000000000000000100-0000000000000abc-100-300-3f1166a29ed0.parquet", objects[0].name)
	assert.NotEqual(t, objects[0].name, strings.ToLower(objects[1].name))
}

func TestWholeMessagesAreAStoredFormat(t *testing.T) {
	at := time.UnixMilli(1_800_000_000_123).UTC()
	msgs := []kafka.Message{
		{Time: at, Key: []byte("k"), Value: []byte("<é>\n"), Headers: []kafka.Header{{Key: "a", Value: []byte{}}, {Key: "a"}, {Key: "\xff", Value: []byte{0xfe}}}},
		{Time: at, Key: []byte{}},
		{Time: at, Value: []byte{0xff, 0}},
	}
	f := newFolder(t)
	require.NoError(t, kqtest.Run(t, repeatable, New(f.Bucket, JSONLines()), msgs).Err)
	const start = `{"topic":"orders","partition":0,"offset":`
	assert.Equal(t, start+`0,"time":"2027-01-15T08:00:00.123Z","key":"k","value":"<é>\n","headers":[{"key":"a","value":""},{"key":"a","value":null},{"key":null,"key_base64":"/w==","value":null,"value_base64":"/g=="}]}
`+start+`1,"time":"2027-01-15T08:00:00.123Z","key":"","value":null,"headers":[]}
`+start+`2,"time":"2027-01-15T08:00:00.123Z","key":null,"value":null,"value_base64":"/wA=","headers":[]}
`, f.lines(t))

	f = newFolder(t)
	require.NoError(t, kqtest.Run(t, repeatable, New(f.Bucket, Parquet()), msgs).Err)
	millis := at.UnixMilli()
	assert.Equal(t, []parquetMessage{
		{"orders", 0, 0, millis, []byte("k"), []byte("<é>\n"), []parquetHeader{{[]byte("a"), []byte{}}, {[]byte("a"), nil}, {[]byte{0xff}, []byte{0xfe}}}},
		{"orders", 0, 1, millis, []byte{}, nil, []parquetHeader{}},
		{"orders", 0, 2, millis, nil, []byte{0xff, 0}, []parquetHeader{}},
	}, rowsOf[parquetMessage](t, f))
}

type order struct {
	Tax   []byte  `json:"tax" parquet:"tax,decimal(0:2)"`
	Price float64 `json:"price" parquet:"price"`
}

func TestAMessageThatCannotBeEncodedFailsAlone(t *testing.T) {
	const good = `{"tax":"AQ==","price":2}`
	f := newFolder(t)
	result := kqtest.Run(t, repeatable, New(f.Bucket, ParquetOf[*order](json.Unmarshal)), append(values(good, "{", `{"tax":"too+long"}`, good), kafka.Message{}))
	assert.Equal(t, []int64{1, 2, 4}, failedOffsets(result))
	assert.Len(t, rowsOf[struct {
		Price float64 `parquet:"price"`
	}](t, f), 2)

	f = newFolder(t)
	result = kqtest.Run(t, repeatable, New(f.Bucket, JSONLinesWith(func(_ context.Context, m kafka.Message) (float64, error) {
		return []float64{1, math.NaN(), 3}[m.Offset], nil
	})), values("", "", ""))
	assert.Equal(t, []int64{1}, failedOffsets(result))
	assert.Equal(t, "1\n3\n", f.lines(t))
}

func TestAWriteThatFailsLeavesNoObject(t *testing.T) {
	for name, fail := range map[string]func() error{"an error": func() error { return assert.AnError }, "a panic": func() error { panic("planned") }} {
		f := newFolder(t)
		var calls atomic.Int64
		kqtest.Run(t, repeatable, New(f.Bucket, raw(func(w io.Writer) error {
			if calls.Add(1) == 1 {
				_, _ = io.WriteString(w, "half")
				return fail()
			}
			_, err := io.WriteString(w, "whole")
			return err
		})), values("a"))
		assert.Equal(t, "whole", string(f.only(t)), name)
		assert.True(t, strings.HasSuffix(f.names(t)[0], "-0-1.txt"))
	}
}

// A frozen owner's call is no Repeat, and only the condition on the write stops it.
func TestAnObjectThatExistsIsLeftAsItIs(t *testing.T) {
	f := newFolder(t)
	text := "first"
	s := New(f.Bucket, raw(func(w io.Writer) error {
		_, err := io.WriteString(w, text)
		text = "second"
		return err
	}))
	result := kqtest.Run(t, repeatable, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		return errors.Join(s.ProcessBatch(ctx, msgs), s.ProcessBatch(ctx, msgs))
	}), values("a"))
	assert.Len(t, result.Calls, 2, "a call has failed")
	assert.Equal(t, "first", string(f.only(t)))
}

func TestAClosedBucketSettlesNothing(t *testing.T) {
	f := newFolder(t)
	require.NoError(t, f.Close())
	result := kqtest.Run(t, repeatable, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		return kqbatch.Fatal(New(f.Bucket, Parquet()).ProcessBatch(ctx, msgs))
	}), values("a"))
	assert.ErrorContains(t, result.Err, "closed")
}

func TestANameFromAMessageStaysOneSegment(t *testing.T) {
	f := newFolder(t)
	byValue := WithFolders(func(m kafka.Message) ([]Folder, error) { return []Folder{{"who", string(m.Value)}}, nil })
	result := kqtest.Run(t, repeatable, New(f.Bucket, JSONLines(), byValue), values("../../x", "..", "", "é =%\x00", strings.Repeat("x", 300), "a.b", "a.b"))
	assert.Equal(t, []int64{4}, failedOffsets(result))
	var folders []string
	for _, name := range f.names(t) {
		segments := strings.Split(name, "/")
		require.Len(t, segments, 3)
		folders = append(folders, segments[1])
	}
	assert.ElementsMatch(t, []string{"who=..%2F..%2Fx", "who=.%2E", "who=__HIVE_DEFAULT_PARTITION__", "who=%C3%A9%20%3D%25%00", "who=a.b"}, folders)
}

func TestAPermanentErrorForOneObjectSparesTheOthers(t *testing.T) {
	f := newFolder(t)
	format := Format{Write: func(_ context.Context, w io.Writer, msgs []kafka.Message) error {
		if string(msgs[0].Value) == "bad" {
			return kqbatch.Permanent(assert.AnError)
		}
		_, err := w.Write(msgs[0].Value)
		return err
	}}
	byValue := WithFolders(func(m kafka.Message) ([]Folder, error) { return []Folder{{"v", string(m.Value)}}, nil })
	result := kqtest.Run(t, repeatable, New(f.Bucket, format, byValue), values("good", "bad", "good", "bad"))
	assert.Equal(t, []int64{1, 3}, failedOffsets(result))
	assert.Equal(t, "good", string(f.only(t)))
}

func TestAWrongSetUpIsFatalAndSaysTheFix(t *testing.T) {
	f := newFolder(t)
	assert.ErrorContains(t, kqtest.Run(t, kqbatch.Config{}, New(f.Bucket, Parquet()), values("1")).Err, "set Config.Repeatable")
	for want, s := range map[string]*Sink{
		"wants a bucket":  New(nil, Parquet()),
		"function is nil": New(f.Bucket, JSONLinesOf[int](nil)),
		"want a struct":   New(f.Bucket, ParquetOf[int](json.Unmarshal)),
	} {
		assert.ErrorContains(t, kqtest.Run(t, repeatable, s, values("1")).Err, want)
	}
	assert.Empty(t, f.names(t))
}
