package rig

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// released is the commit of the last release.
const released = "0ff1753"

// BuildReleased returns a command of the last release, given its folder in the repository.
func BuildReleased(t testing.TB, command string) string {
	root, err := exec.Command("git", "rev-parse", "--show-toplevel").Output()
	require.NoError(t, err)
	dir := t.TempDir()
	for _, args := range [][]string{
		{"git", "-C", strings.TrimSpace(string(root)), "archive", "-o", filepath.Join(dir, "source.tar"), released},
		{"tar", "-C", dir, "-xf", filepath.Join(dir, "source.tar")},
		{"go", "-C", dir, "build", "-trimpath", "-o", "command", command},
	} {
		out, err := exec.Command(args[0], args[1:]...).CombinedOutput()
		require.NoError(t, err, "%v\n%s", args, out)
	}
	return filepath.Join(dir, "command")
}
