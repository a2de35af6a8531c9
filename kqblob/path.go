package kqblob

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

// A Folder is one segment of a path, Key=Value, which Athena, Spark and DuckDB read as a column.
// Both are percent-encoded, so any text stays one segment. An empty Value is Hive's null.
type Folder struct{ Key, Value string }

// Hour returns the folders dt=2026-01-31 and hour=09, in UTC.
func Hour(t time.Time) []Folder {
	return []Folder{{"dt", t.UTC().Format(time.DateOnly)}, {"hour", t.UTC().Format("15")}}
}

// WithFolders puts each message into the folders that a function gives, in the place of the batch's
// hour. A batch then has an object for each path. The function must depend on the message alone, never
// on the clock, or a replay would write it to a second place. Only a Permanent error blames the message.
func WithFolders(folders func(kafka.Message) ([]Folder, error)) Option {
	return func(s *Sink) { s.folders = folders }
}

// A file system allows 255 bytes in a segment. S3 allows 1,024 in a name, of which the bucket's prefix
// and the last segment need some.
const (
	maxSegment = 255
	maxPath    = 768
)

// An object is the messages of a batch that have one path.
type object struct {
	name string
	msgs []kafka.Message
}

func (s *Sink) objectsOf(batch kqbatch.BatchInfo, msgs []kafka.Message) ([]object, error) {
	if s.folders == nil {
		name, err := s.name(batch, Hour(batch.Time))
		return []object{{name, msgs}}, err
	}
	var (
		objects []object
		index   = map[string]int{}
		failed  kqbatch.BatchError
	)
	for _, m := range msgs {
		name, err := s.nameFor(batch, m)
		if kqbatch.IsPermanent(err) {
			failed.Add(m, err)
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("kqblob: the folders of offset %d: %w", m.Offset, err)
		}
		i, known := index[name]
		if !known {
			i = len(objects)
			index[name] = i
			objects = append(objects, object{name: name})
		}
		objects[i].msgs = append(objects[i].msgs, m)
	}
	return objects, failed.Err()
}

func (s *Sink) nameFor(batch kqbatch.BatchInfo, m kafka.Message) (string, error) {
	folders, err := s.folders(m)
	if err != nil {
		return "", err
	}
	return s.name(batch, folders)
}

// name is a stored format: a replay by a later release must find the same object. The numbers are
// padded so that names sort.
func (s *Sink) name(batch kqbatch.BatchInfo, folders []Folder) (string, error) {
	path := escape(batch.Topic)
	for _, f := range folders {
		segment := escape(f.Key) + "=" + cmp.Or(escape(f.Value), "__HIVE_DEFAULT_PARTITION__")
		path += "/" + segment
		if len(segment) > maxSegment || len(path) > maxPath {
			return "", kqbatch.Permanent(fmt.Errorf("kqblob: the folder %.40q makes the path too long; want %d bytes at most in each, and %d in all", f.Key, maxSegment, maxPath))
		}
	}
	extension := s.format.Extension
	if extension != "" && !strings.HasPrefix(extension, ".") {
		extension = "." + extension
	}
	file := fmt.Sprintf("%05d-%019d-%s", batch.Partition, batch.From, batch.ID)
	if s.folders != nil { // a file system that ignores case would take two of the batch's objects for one
		sum := sha256.Sum256([]byte(path))
		file += fmt.Sprintf("-%x", sum[:6])
	}
	return path + "/" + file + extension, nil
}

// escape also encodes a dot at the end, because gocloud would take "../" apart.
func escape(text string) string {
	var out strings.Builder
	for i, c := range []byte(text) {
		alphanumeric := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
		if alphanumeric || c == '-' || c == '_' || c == '.' && i < len(text)-1 {
			out.WriteByte(c)
		} else {
			fmt.Fprintf(&out, "%%%02X", c)
		}
	}
	return out.String()
}
