// Package controls shows that the checkers can fail. Each control compiles the
// library with one fault, through an overlay that leaves the source untouched,
// and expects the simulation, or the core's model, to name
// the guarantee that the fault breaks.
package controls

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch/test/check"
)

// The tests that a control can be run against.
const (
	simulation = "../sim"
	coreModel  = "../../internal/core"
)

var controls = map[string]struct {
	violates             check.Guarantee
	test, file, old, new string
}{
	"commit in completion order": {check.NoLoss, simulation,
		"ordered/queue.go", "if t.seq != q.head {", "if false {"},
	"a batch that is set aside is forgotten": {check.NoLoss, simulation,
		"internal/offsets/offsets.go", "r.Partition.aside = append(r.Partition.aside, r)", "_ = r"},
	"a batch that is set aside is forgotten, in the core": {check.NoLoss, coreModel,
		"internal/offsets/offsets.go", "r.Partition.aside = append(r.Partition.aside, r)", "_ = r"},
	"drop what nothing takes": {check.NoLoss, simulation,
		"internal/retry/answer.go", "if !b.policy.CanGiveUp {", "if false {"},
	"a cancelled call settles": {check.NoLoss, coreModel,
		"internal/core/settle.go", "case b.step.cancelled:", "case false:"},
	"a successor commits what its forerunner had": {check.NoLoss, coreModel,
		"internal/core/partition.go", "c.commitBeforeDelivery(successor)", "successor.offsets = p.offsets\nc.commitBeforeDelivery(successor)"},
	"nothing is set aside": {check.Isolation, simulation,
		"internal/offsets/offsets.go", "if b.ticket == nil {", "if b.ticket == nil || b.open > 0 {"},
	"the topic id is ignored": {check.NoLoss, simulation,
		"internal/cluster/metadata.go", "Topic{ID: t.TopicID, ", "Topic{"},
	"the epoch is ignored": {check.NoLoss, simulation,
		"internal/fetch/identity.go", "return epoch != record.NoEpoch &&", "return false && epoch != record.NoEpoch &&"},
	"last is not pinned": {check.Pinned, simulation,
		"internal/group/start.go", "s.Commit(s.live, positions)", "make([]source.CommitResult, len(positions))"},
	"commits are not renewed": {check.NoSkip, simulation,
		"internal/commit/upkeep.go", "if !p.fresh {", "if false {"},
	"Offset applies wherever a commit is missing": {check.NoSkip, simulation,
		"internal/group/history.go", "return h.fresh[p]", "return h.origin.Rule != FromFirst"},
	"leave without the last commit": {check.HandOver, simulation,
		"internal/core/drain.go", "done := !working && !committing", "done := !working || committing && false"},
	"no window": {check.Bounds, simulation,
		"internal/core/dispatch.go", "FreeSlots: c.cfg.Window - c.commits.WindowUsed(),", "FreeSlots: 1 << 20,"},
	"markers earn no commit": {check.Progress, simulation,
		"internal/offsets/offsets.go", "checkpoint.Offset > before {", "checkpoint.Offset < before {"},
	"lanes are never busy": {check.LaneOrder, simulation,
		"accumulator/pick.go", "l.busy = l.id != 0", "l.busy = false"},
	"an empty value becomes a tombstone": {check.Bytes, simulation,
		"internal/record/block.go", "if length < 0 {", "if length <= 0 {"},
	"a range is called before it is recorded": {check.OneID, simulation,
		"internal/core/repeatable.go", "return b.Range != nil && !b.Range.recorded.Passed()", "return false"},
	"a new owner makes its own cuts": {check.OneID, simulation,
		"internal/core/repeatable.go", "c.commitBeforeDelivery(p)\n\t}\n\tc.replayCuts(p)", "c.commitBeforeDelivery(p)\n}\np.cuts.DropAfter(0)"},
	"a member goes on after a commit that got no answer": {check.OneID, simulation,
		"build.go", "FenceCommits:     c.Repeatable,", ""},
	"cuts are dropped for size": {check.OneID, simulation,
		"internal/cuts/cuts.go", "return stored.Encode(", "stored.List = stored.List[:min(len(stored.List), 2)]\nreturn stored.Encode("},
	"store dispatched ranges as settled": {check.NoLoss, simulation,
		"internal/core/settle.go", "part := &b.parts[i]\n\t\tranges", "part := &b.parts[i]\nif f := part.partition.finished; f != nil {\nf.Add(buffer.Covers(nil, part.Runs))\n}\nranges"},
}

func enable(t *testing.T) {
	if os.Getenv("KQBATCH_CONTROLS") == "" {
		t.Skip("compiles the library many times: make controls")
	}
}

func read(t *testing.T, file string) string {
	source, err := os.ReadFile(filepath.Join("..", "..", file))
	require.NoError(t, err)
	return string(source)
}

// testWith runs go test with another text in the place of one file of the library.
func testWith(t *testing.T, file, source string, args ...string) (output string, err error) {
	dir := t.TempDir()
	path, err := filepath.Abs(filepath.Join("..", "..", file))
	require.NoError(t, err)
	changed := filepath.Join(dir, filepath.Base(file))
	require.NoError(t, os.WriteFile(changed, []byte(source), 0o600))
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": {path: changed}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "overlay.json"), overlay, 0o600))
	out, err := exec.Command("go", append([]string{"test", "-vet=off", "-overlay", filepath.Join(dir, "overlay.json")}, args...)...).CombinedOutput()
	return string(out), err
}

func TestEachFaultIsCaught(t *testing.T) {
	enable(t)
	for name, control := range controls {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source := read(t, control.file)
			require.Equal(t, 1, strings.Count(source, control.old), "the control no longer fits %s", control.file)
			args := []string{control.test, "-run", "TestTally", "-tally"}
			if control.test == simulation {
				args = []string{control.test, "-run", "TestSchedules", "-only", `violated "` + string(control.violates),
					"-rapid.seed=1", "-rapid.checks=2000", "-rapid.shrinktime=1ms", "-rapid.nofailfile"}
			}
			switch {
			case control.violates == check.OneID:
				args = append(args, "-repeatable=3")
			case control.test == simulation: // under that option, a commit that passes an open range is a panic
				args = append(args, "-repeatable=0")
			}
			out, err := testWith(t, control.file, strings.Replace(source, control.old, control.new, 1), args...)
			require.Error(t, err, "the fault went unnoticed")
			require.Contains(t, out, `violated "`+string(control.violates)+`"`)
		})
	}
}
