package record

import (
	"encoding/binary"
	"slices"
)

// index appends an entry for each record of b at or above from. The records are
// data[at:]. It reports false unless they fill that space exactly.
func index(entries []entry, data []byte, at int, b batch, from int64) (_ []entry, headers int, ok bool) {
	var (
		base, span = b.base(), b.next() - b.base()
		millis     = b.int64(atFirstMillis)
		useDelta   = int64(1)
		previous   = int64(-1)
		n          = len(entries)
	)
	if b.is(logAppendTime) {
		millis = b.int64(atMaxMillis)
		useDelta = 0
	}
	entries = slices.Grow(entries, b.count())[:n+b.count()]
	for range b.count() {
		e := &entries[n]
		count := 0
		next := parseSmall(e, data, at)
		if next == 0 {
			next, count = parse(e, data, at)
		}
		at = next
		if next == 0 || e.offset <= previous || e.offset >= span {
			return nil, 0, false
		}
		previous = e.offset
		e.offset = base + e.offset
		e.millis = millis + useDelta*e.millis
		if e.offset >= from {
			n++
			headers += count
		}
	}
	return entries[:n], headers, at == len(data)
}

// parse reads the record at data[at:] into e, with its offset and time as deltas.
// It returns the position after the record, or 0 if that is malformed.
func parse(e *entry, data []byte, at int) (next, headers int) {
	length, at := varint(data, at)
	if length < 0 || length > int64(len(data)-at) {
		return 0, 0
	}
	rec := data[:at+int(length)]
	e.millis, at = varint(rec, at+1) // after one unused byte of attributes
	e.offset, at = varint(rec, at)
	keyLen, key := varint(rec, at)
	valueLen, value := varint(rec, skip(rec, key, keyLen))
	count, at := varint(rec, skip(rec, value, valueLen))
	if count < 0 || count > int64(len(rec)-at) {
		return 0, 0
	}
	for range 2 * count {
		length, at = varint(rec, at)
		at = skip(rec, at, length)
	}
	if at != len(rec) {
		return 0, 0
	}
	e.key = int32(key)
	e.keyLen = int32(keyLen)
	e.value = int32(value)
	e.valueLen = int32(valueLen)
	return at, int(count)
}

// varint and skip return the position after what they read. On bad input that is
// past the end of data, and stays so through later calls, so one check at the
// end of a record covers all of its fields.

func varint(data []byte, at int) (value int64, next int) {
	value, width := binary.Varint(data[min(at, len(data)):])
	if width <= 0 {
		return 0, len(data) + 1
	}
	return value, at + width
}

func skip(data []byte, at int, length int64) int {
	if length < -1 || length > int64(len(data)-at) {
		return len(data) + 1
	}
	return at + int(max(length, 0))
}

// parseSmall is parse, at twice the speed, for the usual record: it has no
// headers, and each of its numbers takes one or two bytes. For any other it
// returns 0. FuzzRecords compares the two.
func parseSmall(e *entry, data []byte, at int) (next int) {
	if len(data)-at < 9 {
		return 0
	}
	length, at := small(data, at)
	next = at + length>>1
	millis, at := small(data, at+1)
	offset, at := small(data, at)
	keyLen, key := small(data, at)
	at = key + keyLen>>1
	if at+2 > len(data) {
		return 0
	}
	valueLen, value := small(data, at)
	// In zigzag, an odd number is negative, and 1 is the length of nil.
	if (length|millis|offset|keyLen|valueLen)>>14 != 0 || length&1 != 0 {
		return 0
	}
	if keyLen&1 != 0 && keyLen != 1 || valueLen&1 != 0 && valueLen != 1 {
		return 0
	}
	if next > len(data) || value+valueLen>>1 != next-1 || data[next-1] != 0 { // the last byte counts the headers
		return 0
	}
	// Field by field, because a literal is built on the stack and then copied.
	e.offset = int64(unzigzag(offset))
	e.millis = int64(unzigzag(millis))
	e.key = int32(key)
	e.keyLen = int32(unzigzag(keyLen))
	e.value = int32(value)
	e.valueLen = int32(unzigzag(valueLen))
	return next
}

// small reads two bytes of a varint at most. A longer one gives 1<<14 or more.
func small(data []byte, at int) (zigzag, next int) {
	if n := int(data[at]); n >= 0x80 {
		return n&0x7f | int(data[at+1])<<7, at + 2
	}
	return int(data[at]), at + 1
}

func unzigzag(n int) int { return n>>1 ^ -(n & 1) }
