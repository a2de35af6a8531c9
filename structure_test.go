package kqbatch

import (
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// impure matches the use of a clock, a goroutine or a channel.
var impure = regexp.MustCompile(`time\.(Now|Since|Until|Sleep|After|AfterFunc|Tick|New\w+)\b|(?m:^\s*go )|<-`)

// The packages that decide what is committed stay away from sockets and clocks.
func TestLayers(t *testing.T) {
	for dir, allowed := range map[string]string{
		"ordered":         "cmp slices binaryheap",
		"accumulator":     "cmp maps slices time",
		"internal/spans":  "cmp slices sort",
		"internal/resume": "base64 binary errors crc32 math bits strings spans",
		"internal/core":   "errors fmt iter math bits slices sort time kafka-go accumulator ordered flow record resume source spans",
		"internal/flow":   "math bits slices sync time",
		"worker": "bytes cmp context errors fmt maphash maps reflect debug slices strings sync atomic time errgroup " +
			"kafka-go call core flow logs record resume source",
	} {
		pkg, err := build.ImportDir(dir, 0)
		require.NoError(t, err)
		for _, path := range pkg.Imports {
			assert.Contains(t, strings.Fields(allowed), path[strings.LastIndex(path, "/")+1:], "%s imports %s", dir, path)
		}
		for _, name := range pkg.GoFiles {
			text, err := os.ReadFile(filepath.Join(dir, name))
			require.NoError(t, err)
			if dir != "worker" {
				assert.Empty(t, impure.FindString(string(text)), "in %s/%s", dir, name)
			}
		}
	}
}

func TestTheRootModuleRequiresNoPeerOrTelemetry(t *testing.T) {
	mod, err := os.ReadFile("go.mod")
	require.NoError(t, err)
	assert.NotRegexp(t, `opentelemetry|prometheus|kfake|kadm|sarama|pgx|zap|logrus|zerolog`, string(mod))
}

// inspect calls see for each node of each Go file of the repository.
func inspect(t *testing.T, see func(path string, at token.Position, node ast.Node)) {
	files := token.NewFileSet()
	err := filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") {
			return err
		}
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			see(filepath.ToSlash(path), files.Position(node.Pos()), node)
		}
		return nil
	})
	require.NoError(t, err)
}

func TestTheHeaderOfAnIfOrASwitchOnlyDeclares(t *testing.T) {
	inspect(t, func(_ string, at token.Position, node ast.Node) {
		var header ast.Stmt
		switch node := node.(type) {
		case *ast.IfStmt:
			header = node.Init
		case *ast.SwitchStmt:
			header = node.Init
		}
		assignment, assigns := header.(*ast.AssignStmt)
		declares := assigns && assignment.Tok == token.DEFINE
		assert.True(t, header == nil || declares, "%v: put this step on a line of its own", at)
	})
}
