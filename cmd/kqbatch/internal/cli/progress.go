package cli

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"golang.org/x/term"

	"github.com/kqbatch/kqbatch"
)

const (
	barWidth  = 30
	barPeriod = 200 * time.Millisecond
)

// A goal is the offsets that an archive has before it.
type goal struct{ starts, ends kadm.ListedOffsets }

func newGoal(starts, ends kadm.ListedOffsets, commits kadm.OffsetResponses) goal {
	commits.Each(func(commit kadm.OffsetResponse) {
		if start, ok := starts.Lookup(commit.Topic, commit.Partition); ok {
			start.Offset = resumeAt(commit.At, start.Offset, ends[commit.Topic][commit.Partition].Offset)
			starts[commit.Topic][commit.Partition] = start
		}
	})
	return goal{starts, ends}
}

// bar draws how much of the goal is committed.
func (g goal) bar(partitions []kqbatch.PartitionStats) string {
	var done, total int64
	g.starts.Each(func(start kadm.ListedOffset) {
		total += max(g.ends[start.Topic][start.Partition].Offset-start.Offset, 0)
	})
	for _, p := range partitions {
		id := int32(p.Partition)
		done += max(min(p.Committed, g.ends[p.Topic][id].Offset)-g.starts[p.Topic][id].Offset, 0)
	}
	share := float64(done) / float64(max(total, 1))
	return fmt.Sprintf("[%-*s] %3d%%  %d of %d", barWidth, strings.Repeat("#", int(share*barWidth)), int(100*share), done, total)
}

// showProgress keeps a bar on a terminal, and on nothing else, until stop.
func (g goal) showProgress(w io.Writer, consumer *kqbatch.Consumer) (stop func()) {
	if file, ok := w.(*os.File); !ok || !term.IsTerminal(int(file.Fd())) {
		return func() {}
	}
	const eraseLine = "\x1b[K"
	stopping := make(chan struct{})
	go func() {
		defer close(stopping)
		for {
			if partitions := consumer.Stats().Partitions; len(partitions) > 0 {
				fmt.Fprint(w, eraseLine, g.bar(partitions), "\r") // a line of the log then overwrites it
			} else {
				fmt.Fprint(w, eraseLine, "Waiting for the group\r")
			}
			select {
			case <-stopping:
				fmt.Fprint(w, eraseLine)
				return
			case <-time.After(barPeriod):
			}
		}
	}()
	return func() {
		stopping <- struct{}{}
		<-stopping
	}
}
