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

// shared matches the limiter that the workers share, which no core may touch.
var shared = regexp.MustCompile(`\*flow\.(Limiter|Client)\b`)

// The packages that decide what is committed stay away from sockets and clocks, and those
// around the core do not know of each other.
func TestLayers(t *testing.T) {
	for dir, allowed := range map[string]string{
		"ordered":             "cmp slices binaryheap",
		"accumulator":         "cmp maps slices time",
		"internal/alarm":      "time",
		"internal/spans":      "cmp slices sort",
		"internal/offsets":    "fmt math slices ordered record spans",
		"internal/commit":     "bits slices strings time alarm record source",
		"internal/buffer":     "fmt iter list math slices sort strings time kafka-go accumulator alarm record source spans",
		"internal/retry":      "cmp slices",
		"internal/sched":      "cmp iter slices time alarm record",
		"internal/resume":     "base64 binary bits crc32 errors fmt math slices strings record spans",
		"internal/quarantine": "math slices resume", // for the marker's type
		"internal/cuts":       "cmp fmt slices time record resume",
		"internal/flow":       "math bits slices sync time",
		"internal/core":       "errors fmt maps slices time alarm buffer commit cuts flow offsets quarantine record resume retry sched source spans",
		"worker": "bytes cmp context errors fmt maphash v2 debug runtime slices sync atomic time errgroup " +
			"kafka-go buffer call core flow logs record source testhook",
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
				assert.Empty(t, impure.FindString(string(text))+shared.FindString(string(text)), "in %s/%s", dir, name)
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

func TestNoStructOfTheLibraryHasMoreThanTwentyFields(t *testing.T) {
	elsewhere := regexp.MustCompile(`^(test|bench|examples)/|_test\.go$`)
	inspect(t, func(path string, at token.Position, node ast.Node) {
		spec, isType := node.(*ast.TypeSpec)
		if !isType || elsewhere.MatchString(path) || strings.HasSuffix(spec.Name.Name, "Config") {
			return
		}
		if fields, isStruct := spec.Type.(*ast.StructType); isStruct {
			assert.LessOrEqual(t, fields.Fields.NumFields(), 20, "%v: %s", at, spec.Name)
		}
	})
}
