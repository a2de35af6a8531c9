package controls

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// noTracker takes the place of the tracker in one call, and does nothing.
const noTracker = `
type noTracker struct{}

func (noTracker) Open(any, int64) *tracked.Partition      { return nil }
func (noTracker) Dispatch([]tracked.Range) *tracked.Batch { return nil }
func (noTracker) Ack(_, _, _ any)                         {}
func (noTracker) SetAside(any)                            {}
func (noTracker) Overtaken(any) bool                      { return false }
func (noTracker) Skip(_, _ any)                           {}
func (noTracker) Rewind(_, _ any)                         {}
func (noTracker) CollectReleased() []*tracked.Partition   { return nil }
`

// noticed is what the core's model must find without a call. The others only let commits come sooner.
var noticed = map[string]string{
	"Open": "a panic", "Dispatch": "a panic", "Ack": `violated "progress"`, "Skip": `violated "progress"`, "CollectReleased": `violated "progress"`,
}

func TestNoForgottenCallOfTheTrackerGivesAnEarlyCommit(t *testing.T) {
	enable(t)
	files, err := filepath.Glob(coreModel + "/*.go")
	require.NoError(t, err)
	called := map[string]bool{}
	for _, path := range files {
		file := "internal/core/" + filepath.Base(path)
		source := read(t, file)
		for _, at := range regexp.MustCompile(`c\.tracker\.(\w+)\(`).FindAllStringSubmatchIndex(source, -1) {
			method := source[at[2]:at[3]]
			called[method] = true
			if method != "SetAside" && method != "Overtaken" && method != "Open" {
				assert.Equal(t, "settle.go", filepath.Base(path), "it calls %s", method)
			}
			t.Run(fmt.Sprintf("%s in %s:%d", method, filepath.Base(path), strings.Count(source[:at[0]], "\n")+1), func(t *testing.T) {
				t.Parallel()
				without := source[:at[0]] + "(noTracker{})." + source[at[2]:] + noTracker
				without = strings.Replace(without, "package core\n", "package core\nimport tracked \"github.com/kqbatch/kqbatch/internal/offsets\"\n", 1)
				out, _ := testWith(t, file, without, coreModel, "-v", "-run", "TestTally", "-tally")
				require.Regexp(t, `--- (PASS|FAIL): TestTally`, out)
				t.Log(regexp.MustCompile(`(violated|a panic).*`).FindAllString(out, -1))
				assert.NotContains(t, out, `violated "no loss"`)
				assert.Contains(t, out, noticed[method])
			})
		}
	}
	for method := range noticed {
		assert.True(t, called[method], "no call of %s was found", method)
	}
}
