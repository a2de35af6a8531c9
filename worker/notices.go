package worker

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/core"
)

// report logs a notice of the core.
func (w *Worker) report(notice core.Notice) {
	switch n := notice.(type) {
	case core.IgnoredMetadata:
		w.log.Warn("ignoring commit metadata; messages above the committed offset will be delivered",
			"topic", n.Partition.Topic, "partition", n.Partition.ID, "offset", n.Offset, "reason", n.Why)
	case core.MetadataLimited:
		w.log.Warn("the broker refuses the commit metadata; SkipFinished will store fewer ranges, CrashLimit needs 64 bytes, and Repeatable needs 128 and will run fewer batches at once, "+
			"until offset.metadata.max.bytes is 4096 and the consumer restarts", "limit", n.Limit)
	case core.CutsDropped:
		w.log.Error("the log or its commit has been set back since batches were recorded; their offsets will be delivered under new ids",
			"topic", n.Partition.Topic, "partition", n.Partition.ID)
	case core.ShortBatch:
		w.log.Warn("the buffer is full while a processor is idle, so batches go before they are full; raise BufferLen or BufferBytes for larger ones",
			"batch", n.Size, "chunk_size", w.cfg.ChunkSize, "buffer_len", w.cfg.BufferLen, "buffered_bytes", n.BufferedBytes)
	case core.OversizedBatch:
		w.log.Warn("one batch will take more memory than BufferBytes, and so run alone; set ChunkBytes for smaller ones, or raise BufferBytes",
			"batch_bytes", n.Bytes, "chunk_size", w.cfg.ChunkSize)
	case core.Stalled:
		w.log.Warn("the commit window is stalled behind one batch", "offsets", n.Extents.String(), "age", age(n.Started),
			"attempts", n.Attempts, "last_error", textOf(n.Err), "window_used", n.WindowUsed, "window", w.cfg.Window)
	case core.StallEnded:
		w.log.Info("the stalled batch has ended", "offsets", n.Extents.String())
	case core.Held:
		w.log.Warn("a partition is held", "topic", n.Partition.Topic, "partition", n.Partition.ID, "offset", n.Offset,
			"age", age(n.Since), "reason", string(n.Cause), "last_error", textOf(n.Err))
	case core.Moving:
		w.log.Info("a held partition is moving again", "topic", n.Partition.Topic, "partition", n.Partition.ID)
	case core.Isolated:
		args := []any{"topic", n.Partition.Topic, "partition", n.Partition.ID, "offset", n.Offset, "crashes", n.Crashes}
		switch {
		case n.Strikes > 0 && n.Suspect >= n.Offset:
			w.log.Error("the process ended while one message ran alone", append(args, "suspect", n.Suspect, "times", n.Strikes)...)
		case n.Until > n.Offset:
			w.log.Error("the process ended while one batch ran alone; running its messages one by one, or in pieces if they are many", append(args, "last", n.Until-1)...)
		default:
			w.log.Warn("CrashLimit is reached; running the partition's batches alone", args...)
		}
	case core.PoisonFound:
		w.log.Error("a message ends the process; it will be given up on without another call", "topic", n.Partition.Topic, "partition", n.Partition.ID, "offset", n.Offset)
	case core.Forgiven:
		w.log.Info("a partition that ran alone is at full speed again", "topic", n.Partition.Topic, "partition", n.Partition.ID)
	case core.DrainTimedOut:
		w.log.Warn("DrainTimeout has passed, or the stop's deadline is near; cancelling the running batches, which will be delivered again",
			"batches", n.Batches, "drain_timeout", w.cfg.DrainTimeout)
	}
}

func age(since time.Time) time.Duration { return time.Since(since).Round(time.Millisecond) }

func textOf(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
