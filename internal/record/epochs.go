package record

import (
	"math"
	"slices"
)

// A TopicID tells a topic from another of the same name. It is zero on brokers before Kafka 2.8.
type TopicID = [16]byte

// NoEpoch is the leader epoch of an offset whose epoch is not known.
const NoEpoch = -1

// Epochs says which leader wrote each stretch of a log, by ascending offset. A
// truncated log reuses offsets, but an offset and an epoch identify a record.
type Epochs []EpochStart

// An EpochStart is the first offset that is known to be of an epoch.
type EpochStart struct {
	Offset int64
	Epoch  int32
}

// EpochsBefore returns what a position says of its log: the epoch of what precedes it.
func EpochsBefore(epoch int32) Epochs { return Epochs{{-1, epoch}} }

// Add says that the log from offset on is of epoch, whatever was known of it before.
func (e *Epochs) Add(offset int64, epoch int32) {
	*e = (*e)[:e.index(offset-1)+1]
	if len(*e) == 0 || (*e)[len(*e)-1].Epoch != epoch {
		*e = append(*e, EpochStart{offset, epoch})
	}
}

func (e Epochs) index(offset int64) int {
	i := len(e) - 1
	for i >= 0 && e[i].Offset > offset {
		i--
	}
	return i
}

// At returns the epoch of offset, and where the next one begins.
func (e Epochs) At(offset int64) (epoch int32, end int64) {
	i := e.index(offset)
	epoch = NoEpoch
	end = math.MaxInt64
	if i >= 0 {
		epoch = e[i].Epoch
	}
	if i+1 < len(e) {
		end = e[i+1].Offset
	}
	return epoch, end
}

// Before returns the epoch that goes with a position.
func (e Epochs) Before(position int64) int32 {
	epoch, _ := e.At(position - 1)
	return epoch
}

// After returns the first offset that was seen to be of a later epoch than epoch.
func (e Epochs) After(epoch int32) int64 {
	if i := slices.IndexFunc(e, func(s EpochStart) bool { return s.Offset >= 0 && s.Epoch > epoch }); i >= 0 {
		return e[i].Offset
	}
	return math.MaxInt64
}

// Forget drops what no position from this one on needs.
func (e *Epochs) Forget(position int64) { *e = (*e)[max(e.index(position-1), 0):] }
