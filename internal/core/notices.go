package core

import (
	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
)

// A Notice is something that an operator should hear of.
type Notice interface{ notice() }

func (c *Core) notify(n Notice) { c.ready.Notices = append(c.ready.Notices, n) }

type (
	// IgnoredMetadata says that the ranges stored with a commit will not be skipped.
	IgnoredMetadata struct {
		Partition record.Partition
		Offset    int64
		Why       error
	}
	// MetadataLimited says that the broker has refused a commit's metadata, which is now kept to Limit bytes.
	MetadataLimited struct{ Limit int }
	// CutsDropped says that a partition's log no longer has the messages of some recorded cuts.
	CutsDropped struct{ Partition record.Partition }
	// ShortBatch is the first batch that a bound of the buffer has cut before its time.
	ShortBatch struct{ Size, BufferedBytes int }
	// OversizedBatch is the first batch of one partition that will be larger than the whole buffer.
	OversizedBatch struct{ Bytes int }
	// Stalled is the oldest batch, once it has held the commit back for too long.
	Stalled struct {
		BatchView
		WindowUsed int
	}
	// StallEnded says that a batch that was Stalled is over.
	StallEnded struct{ Extents buffer.Extents }
	// DrainTimedOut counts the batches that were cancelled at a drain's cutoff.
	DrainTimedOut struct{ Batches int }
	// Moving says that a partition that was announced as Held is no longer.
	Moving struct{ Partition record.Partition }
	// Isolated says that a partition begins with CrashLimit crashes or more.
	Isolated struct {
		Partition record.Partition
		Offset    int64
		resume.CrashMarker
	}
	// PoisonFound says that a message is given up on for ending the process.
	PoisonFound struct {
		Partition record.Partition
		Offset    int64
	}
	// Forgiven says that a partition that was Isolated runs at full speed again.
	Forgiven struct{ Partition record.Partition }
)

func (IgnoredMetadata) notice() {}
func (MetadataLimited) notice() {}
func (CutsDropped) notice()     {}
func (ShortBatch) notice()      {}
func (OversizedBatch) notice()  {}
func (Stalled) notice()         {}
func (StallEnded) notice()      {}
func (DrainTimedOut) notice()   {}
func (Moving) notice()          {}
func (Held) notice()            {}
func (Isolated) notice()        {}
func (PoisonFound) notice()     {}
func (Forgiven) notice()        {}
