// Package controls shows that the checkers can fail. Each control compiles the
// library with one fault, through an overlay that leaves the source untouched,
// and expects the simulation to name the guarantee that the fault breaks.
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

var controls = map[string]struct {
	violates       check.Guarantee
	file, old, new string
}{
	"commit in completion order": {check.NoLoss,
		"ordered/queue.go", "if t.seq != q.head {", "if false {"},
	"commit regardless of generation": {check.NoRegression,
		"worker/generation.go", "	if b.g != g {\n", `	if b.g != g {
		for _, e := range b.extents {
			_ = g.src.Commit(g.work, []source.Position{{Partition: e.partition.id, Offset: e.partition.due}})
		}
`},
	"last is not pinned": {check.Pinned,
		"internal/group/start.go", "err = g.Commit(g.live, unsent)", "err = nil"},
	"leave without the last commit": {check.HandOver,
		"worker/drain.go", "	case g.ledger.idle():\n", "	case true:\n"},
	"no window": {check.Bounds,
		"worker/generation.go", "if !g.ledger.windowFull() {", "if true {"},
	"markers earn no commit": {check.Progress,
		"worker/ledger.go", "p.frontier > before {", "p.frontier < before {"},
	"lanes are never busy": {check.LaneOrder,
		"accumulator/pick.go", "return !busy", "return !busy || true"},
	"store dispatched ranges as settled": {check.NoLoss,
		"worker/ledger.go", "		p.waiting -= r.len()\n", "		p.waiting -= r.len()\n		if p.finished != nil {\n			p.finished.settled.Add(r.cover())\n		}\n"},
}

func TestEachFaultIsCaught(t *testing.T) {
	if os.Getenv("KQBATCH_CONTROLS") == "" {
		t.Skip("compiles the library many times: make controls")
	}
	for name, control := range controls {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, replace := t.TempDir(), map[string]string{}
			path, err := filepath.Abs(filepath.Join("..", "..", control.file))
			require.NoError(t, err)
			source, err := os.ReadFile(path)
			require.NoError(t, err)
			require.Equal(t, 1, strings.Count(string(source), control.old), "the control no longer fits %s", control.file)
			replace[path] = filepath.Join(dir, filepath.Base(path))
			require.NoError(t, os.WriteFile(replace[path], []byte(strings.Replace(string(source), control.old, control.new, 1)), 0o600))
			overlay, err := json.Marshal(map[string]map[string]string{"Replace": replace})
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(filepath.Join(dir, "overlay.json"), overlay, 0o600))

			out, err := exec.Command("go", "test", "-vet=off", "-overlay", filepath.Join(dir, "overlay.json"), "../sim", "-run", "TestSchedules",
				"-rapid.seed=1", "-rapid.checks=2000", "-rapid.shrinktime=1ms", "-rapid.nofailfile", "-only", `violated "`+string(control.violates)).CombinedOutput()
			require.Error(t, err, "the fault went unnoticed")
			require.Contains(t, string(out), `violated "`+string(control.violates)+`"`)
		})
	}
}
