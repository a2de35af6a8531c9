package resume

import (
	"encoding/binary"
	"math"
	"strings"
)

// markerPrefix begins version 2, which is a crash marker, a semicolon, and then nothing or version 1.
// docs/crashes.md specifies it.
const markerPrefix = family + "2:"

// A CrashMarker is what CrashLimit knows of a partition.
type CrashMarker struct {
	Crashes int64 // unclean ends in a row
	Until   int64 // a call of messages below this offset was alone in a process that ended
	Suspect int64 // the offset of a message that was so by itself,
	Strikes int64 // this many times
}

func (t *CrashMarker) fields() []*int64 {
	return []*int64{&t.Crashes, &t.Until, &t.Suspect, &t.Strikes}
}

// Encode returns what goes before the rest of a partition's metadata: nothing for a zero crash marker.
func (t CrashMarker) Encode(topic string, partition int32) string {
	if t == (CrashMarker{}) {
		return ""
	}
	var data []byte
	for _, n := range t.fields() {
		data = binary.AppendUvarint(data, uint64(*n))
	}
	return markerPrefix + seal(topic, partition, data) + ";"
}

// EncodeWithin is Encode, or nothing if that is longer than room.
func (t CrashMarker) EncodeWithin(topic string, partition int32, room int) string {
	if text := t.Encode(topic, partition); len(text) <= room {
		return text
	}
	return ""
}

// CutMarker returns the crash marker that metadata begins with, and the rest. If it has none that is
// sound, the crash marker is zero and the rest is all of it.
func CutMarker(topic string, partition int32, metadata string) (t CrashMarker, rest string) {
	head, rest, whole := strings.Cut(metadata, ";")
	text, versioned := strings.CutPrefix(head, markerPrefix)
	data, sound := unseal(topic, partition, text)
	if !whole || !versioned || !sound {
		return CrashMarker{}, metadata
	}
	for _, field := range t.fields() {
		n, width := binary.Uvarint(data)
		if width <= 0 || n >= math.MaxInt64 {
			return CrashMarker{}, metadata
		}
		*field = int64(n)
		data = data[width:]
	}
	return t, rest
}
