package test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The workspace takes the highest version that any of its modules requires. If that
// were above the library's own, the tests would run on code that users do not get.
func TestUsersGetTheVersionsThatAreTested(t *testing.T) {
	t.Parallel()
	for _, module := range []string{"..", "../kqotel", "../kqpg", "../kqblob", "../kqclickhouse"} {
		versions := func(workspace string) []string {
			list := exec.Command("go", "list", "-deps", "-f", "{{with .Module}}{{if not (or .Main .Replace)}}{{.Path}}@{{.Version}}{{end}}{{end}}", "./...")
			list.Dir, list.Env = module, append(os.Environ(), "GOWORK="+workspace)
			out, err := list.Output()
			require.NoError(t, err)
			return strings.Fields(string(out))
		}
		assert.Equal(t, versions("off"), versions(""), module)
	}
}
