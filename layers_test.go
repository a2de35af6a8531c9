package kqbatch

import (
	"go/build"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The packages that decide what is committed stay away from sockets and clocks.
func TestLayers(t *testing.T) {
	for dir, allowed := range map[string]string{
		"ordered":         "cmp slices binaryheap",
		"accumulator":     "slices time",
		"internal/spans":  "slices sort",
		"internal/resume": "base64 binary errors crc32 math bits strings spans",
		"worker": "cmp context errors fmt maphash iter math reflect debug slices strconv strings sync atomic time errgroup " +
			"kafka-go accumulator ordered logs record resume source spans",
	} {
		pkg, err := build.ImportDir(dir, 0)
		require.NoError(t, err)
		for _, path := range pkg.Imports {
			assert.Contains(t, strings.Fields(allowed), path[strings.LastIndex(path, "/")+1:], "%s imports %s", dir, path)
		}
	}
}

func TestTheRootModuleRequiresNoPeerOrTelemetry(t *testing.T) {
	mod, err := os.ReadFile("go.mod")
	require.NoError(t, err)
	assert.NotRegexp(t, `opentelemetry|prometheus|franz-go|sarama|pgx|zap|logrus|zerolog`, string(mod))
}
