//go:build !race

package sim

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/tap"
)

// This file has the steps in which a group can lose its commits.

// rest leaves the topic quiet for longer than commits are kept. Then it stops every consumer, and
// writes before a new one starts. It does so once in a run, because it takes long.
func (w *world) rest(s step) {
	if w.rested || len(w.live) == 0 {
		return
	}
	w.rested = true
	time.Sleep(max(time.Until(w.quietAt), 0) + retention + 10*time.Second)
	for _, m := range slices.Clone(w.live) {
		w.remove(m)
		_ = m.stop(30 * time.Second) // the checkers judge the drain
	}
	w.write(w.producer, s.Target, s.Count, true)
	time.Sleep(3 * time.Second)
	w.noteErased()
	w.join(s.Skip)
}

// erase deletes the group while its consumers are cut off. A consumer that starts before they have
// committed again could not tell the group from a new one, so the step waits for that.
func (w *world) erase(s step) {
	time.Sleep(time.Until(w.quietAt))
	w.background.Wait()
	allJoined := func() bool {
		return !slices.ContainsFunc(w.live, func(m *member) bool { return m.Stats().Workers[0].State != "consuming" })
	}
	if len(w.live) == 0 || !within(time.Minute, allJoined) {
		return
	}
	for _, m := range w.live {
		m.fault(time.Hour, nil, tap.Fault{DropRequest: true})
	}
	w.write(w.producer, s.Target, s.Count, true)
	within(time.Minute, func() bool {
		deleted, err := kadm.NewClient(w.producer).DeleteGroup(context.Background(), w.Config.Group)
		return err == nil && deleted.Err == nil
	})
	w.noteErased()
	for _, m := range w.live {
		m.tap.Inject(nil)
	}
	within(5*time.Minute, func() bool { return len(w.withCommit()) == w.Partitions })
}

func (w *world) withCommit() []int32 {
	group := w.fake.GroupInfo(w.Config.Group)
	if group == nil {
		return nil
	}
	return slices.Collect(maps.Keys(group.Commits[topic]))
}

func (w *world) noteErased() {
	kept := w.withCommit()
	for id := range int32(w.Partitions) {
		if !slices.Contains(kept, id) {
			w.history.Erased(check.Partition{Topic: topic, ID: id})
		}
	}
}
