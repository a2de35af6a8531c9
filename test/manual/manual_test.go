// Package manual checks the README and the docs: their Go blocks compile, and their links lead somewhere.
package manual

import (
	"encoding/json"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/kqbatch/kqbatch"

// A block that is no whole program may use these packages, and the names of given.
var packages = []string{
	"context", "crypto/tls", "encoding/json", "errors", "fmt", "log", "net/http", "os", "strings", "testing", "time",
	"github.com/jackc/pgx/v5", "github.com/jackc/pgx/v5/pgxpool", "github.com/segmentio/kafka-go",
	"github.com/segmentio/kafka-go/sasl/plain", "go.yaml.in/yaml/v3", "golang.org/x/time/rate",
	module, module + "/kqblob", module + "/kqhttp", module + "/kqotel", module + "/kqpg", module + "/kqtest",
}

const given = `
type Order struct{ ID string }

var (
	ctx       context.Context
	k         *kqbatch.Kafka
	cfg       kqbatch.Config
	cluster   kqbatch.KafkaConfig
	processor kqbatch.BatchProcessor
	consumer  *kqbatch.Consumer
	msgs      []kafka.Message
	pool      *pgxpool.Pool
	sink      *kqpg.Sink
	insert    func(context.Context, Order) error
	writeUnlessKnown func(context.Context, string, []kafka.Message) error
	// The shape of AWS's package, which no module here depends on.
	signer struct{ GenerateAuthToken func(context.Context, string) (string, int64, error) }
)
`

// pages returns the text of each page by its path.
func pages(t *testing.T) map[string]string {
	texts := map[string]string{}
	for _, pattern := range []string{"../../*.md", "../../*/*.md"} {
		names, err := filepath.Glob(pattern)
		require.NoError(t, err)
		for _, name := range names {
			text, err := os.ReadFile(name)
			require.NoError(t, err)
			texts[name] = string(text)
		}
	}
	return texts
}

// program makes a file of a block, which may be one already, or declarations, or statements.
func program(block string) string {
	parse := func(source string) *ast.File {
		if file, err := parser.ParseFile(token.NewFileSet(), "", source, 0); err == nil {
			return file
		}
		return nil
	}
	const clause = "package block\n"
	if parse(block) != nil {
		return block
	}
	if parse(clause+block) == nil {
		uses := ""
		if file := parse(clause + "func _() {\n" + block + "}"); file != nil {
			for _, statement := range file.Decls[0].(*ast.FuncDecl).Body.List {
				if assignment, ok := statement.(*ast.AssignStmt); ok && assignment.Tok == token.DEFINE {
					for _, name := range assignment.Lhs {
						uses += strings.TrimPrefix(fmt.Sprintf("_ = %s\n", name), "_ = _\n")
					}
				}
			}
		}
		block = "func _() error {\n" + block + uses + "return nil\n}\n"
	}
	imports := ""
	for _, p := range packages {
		name := path.Base(regexp.MustCompile(`/v\d+$|-go$`).ReplaceAllString(p, ""))
		if regexp.MustCompile(`\b` + name + `\.[A-Z]`).MatchString(given + block) {
			imports += fmt.Sprintf("import %q\n", p)
		}
	}
	return clause + imports + given + block
}

func TestEveryGoBlockCompiles(t *testing.T) {
	dir, replace, targets := t.TempDir(), map[string]string{}, []string{}
	for name, text := range pages(t) {
		for _, at := range regexp.MustCompile("(?ms)^```go\n(.*?)^```").FindAllStringSubmatchIndex(text, -1) {
			target, line := fmt.Sprint("./block", len(targets)), strings.Count(text[:at[2]], "\n")+1
			file, err := filepath.Abs(filepath.Join(target, "block.go"))
			require.NoError(t, err)
			replace[file], targets = filepath.Join(dir, target+".go"), append(targets, target)
			source := program(fmt.Sprintf("//line %s:%d\n%s", filepath.Base(name), line, text[at[2]:at[3]]))
			require.NoError(t, os.WriteFile(replace[file], []byte(source), 0o600))
		}
	}
	require.NotEmpty(t, targets)
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": replace})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "overlay.json"), overlay, 0o600))
	out, err := exec.Command("go", append([]string{"build", "-overlay", filepath.Join(dir, "overlay.json")}, targets...)...).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	texts := pages(t)
	for name, text := range texts {
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`).FindAllStringSubmatch(text, -1) {
			target := name
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(name), link[1])
			}
			if _, err := os.Stat(target); !assert.NoError(t, err, name) || link[2] == "" {
				continue
			}
			var anchors []string
			for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(texts[target], -1) {
				anchors = append(anchors, strings.ReplaceAll(regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-"))
			}
			assert.Contains(t, anchors, link[2], "%s links to %s", name, target)
		}
	}
}
