package record

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
)

// The layout of a record batch: https://kafka.apache.org/documentation/#recordbatch
const (
	atLength      = 8
	prefixLen     = 12 // the base offset and the length of what follows
	atLeaderEpoch = 12
	atMagic       = 16
	atCRC         = 17
	atAttributes  = 21 // the CRC covers everything from here on
	atLastDelta   = 23
	atFirstMillis = 27
	atMaxMillis   = 35
	atProducer    = 43
	atCount       = 57
	batchHeadLen  = 61
	legacyHeadLen = 26 // formats v0 and v1 have the offset, length and magic in the same places

	codecMask     = 0x07
	logAppendTime = 0x08
	transactional = 0x10
	control       = 0x20

	minRecordLen = 7
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// A batch is the bytes of one record batch, at least its header. A legacy one is a
// message of format v0 or v1, whose offset is that of the last that it wraps.
type batch []byte

// batchLen returns the whole length that the prefix of a batch declares.
func batchLen(prefix []byte) int64 {
	return prefixLen + int64(int32(binary.BigEndian.Uint32(prefix[atLength:])))
}

// nextBatch returns the first batch of a chunk's data.
func nextBatch(data []byte) batch { return batch(data[:batchLen(data)]) }

func (b batch) int32(at int) int32 { return int32(binary.BigEndian.Uint32(b[at:])) }
func (b batch) int64(at int) int64 { return int64(binary.BigEndian.Uint64(b[at:])) }

func (b batch) base() int64       { return b.int64(0) }
func (b batch) legacy() bool      { return b[atMagic] < 2 }
func (b batch) count() int        { return int(b.int32(atCount)) }
func (b batch) codec() byte       { return b[atAttributes+1] & codecMask }
func (b batch) is(flag byte) bool { return b[atAttributes+1]&flag != 0 }

func (b batch) next() int64 {
	if b.legacy() {
		return b.base() + 1
	}
	return b.base() + int64(b.int32(atLastDelta)) + 1
}

func (b batch) leaderEpoch() int32 {
	if b.legacy() {
		return NoEpoch
	}
	return b.int32(atLeaderEpoch)
}

func (b batch) verify() error {
	if sum, want := crc32.Checksum(b[atAttributes:], castagnoli), uint32(b.int32(atCRC)); sum != want {
		return fmt.Errorf("its CRC is %08x, but its bytes give %08x", want, sum)
	}
	if b.base() < 0 || b.base() > math.MaxInt64-math.MaxInt32-1 || b.int32(atLastDelta) < 0 || b.count() < 0 {
		return errors.New("an offset or the record count is out of range")
	}
	return nil
}

// An Error reports a record batch that cannot be decoded.
type Error struct {
	Partition Partition
	Offset    int64 // the first offset that could not be delivered
	Err       error
}

func (e *Error) Error() string {
	return fmt.Sprintf("cannot decode the record batch at topic %q, partition %d, offset %d: %v",
		e.Partition.Topic, e.Partition.ID, e.Offset, e.Err)
}

func (e *Error) Unwrap() error { return e.Err }

var errOverLimit = errors.New("it needs more than the limit")

func errTooLarge(limit int) error {
	return fmt.Errorf("%w of %d bytes; if it is genuine, raise BufferBytes above its size", errOverLimit, limit)
}
