package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/kqbatch/kqbatch/internal/resume"
)

// metadata is what a commit says beside its offset.
type metadata struct {
	Finished []offsetRange `json:"finished,omitempty"` // by SkipFinished or Repeatable
	Open     []offsetRange `json:"open,omitempty"`     // by Repeatable
	// The next two are by CrashLimit, as they would be if the owner died now.
	Crashes    int64  `json:"crashes,omitempty"`
	Suspect    *int64 `json:"suspect,omitempty"`
	Unreadable string `json:"unreadable,omitempty"` // why
}

type offsetRange struct {
	First int64 `json:"first"`
	Last  int64 `json:"last"`
}

var errOtherBase = errors.New("it was written for another offset")

// decodeMetadata returns nil if there is none.
func decodeMetadata(commit kadm.Offset) *metadata {
	if commit.Metadata == "" {
		return nil
	}
	m := &metadata{}
	read := m.readFinished
	if resume.HasCuts(commit.Metadata) {
		read = m.readCuts
	}
	if err := read(commit); err != nil {
		m.Unreadable = err.Error()
	}
	return m
}

func (m *metadata) readCuts(commit kadm.Offset) error {
	cuts, err := resume.DecodeCuts(commit.Topic, commit.Partition, commit.Metadata)
	if err != nil {
		return err
	}
	if cuts.Base != commit.At {
		return errOtherBase
	}
	for _, cut := range cuts.List {
		if cut.Finished {
			m.Finished = append(m.Finished, offsetRange{cut.From, cut.To - 1})
		} else {
			m.Open = append(m.Open, offsetRange{cut.From, cut.To - 1})
		}
	}
	return nil
}

func (m *metadata) readFinished(commit kadm.Offset) error {
	marker, rest := resume.CutMarker(commit.Topic, commit.Partition, commit.Metadata)
	m.Crashes = marker.Crashes
	if marker.Strikes > 0 {
		m.Suspect = &marker.Suspect
	}
	if rest == "" {
		return nil
	}
	payload, err := resume.Decode(commit.Topic, commit.Partition, rest)
	if err != nil {
		return err
	}
	if payload.Base != commit.At {
		return errOtherBase
	}
	for _, span := range payload.Settled {
		m.Finished = append(m.Finished, offsetRange{span.From, span.To - 1})
	}
	return nil
}

// finishedBetween counts the finished offsets in [from, to).
func (m *metadata) finishedBetween(from, to int64) (n int64) {
	if m == nil {
		return 0
	}
	for _, r := range m.Finished {
		n += max(min(r.Last+1, to)-max(r.First, from), 0)
	}
	return n
}

func (m *metadata) String() string {
	if m == nil {
		return ""
	}
	var parts []string
	if len(m.Open) > 0 {
		parts = append(parts, "open "+someOf(m.Open))
	}
	if len(m.Finished) > 0 {
		parts = append(parts, "finished "+someOf(m.Finished))
	}
	if m.Crashes > 0 {
		parts = append(parts, fmt.Sprintf("crashes %d, counting a member that runs now", m.Crashes))
	}
	if m.Suspect != nil {
		parts = append(parts, fmt.Sprintf("suspect %d", *m.Suspect))
	}
	if m.Unreadable != "" {
		parts = append(parts, "not read: "+m.Unreadable)
	}
	return strings.Join(parts, "; ")
}

func someOf(ranges []offsetRange) string {
	const most = 3
	var texts []string
	for _, r := range ranges[:min(len(ranges), most)] {
		texts = append(texts, fmt.Sprintf("%d-%d", r.First, r.Last))
	}
	if len(ranges) > most {
		texts = append(texts, fmt.Sprintf("and %d more", len(ranges)-most))
	}
	return strings.Join(texts, ", ")
}
