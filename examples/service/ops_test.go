package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch/test/rig"
)

// checkNames fails unless a scrape has every metric and label that the alerts and the dashboard name.
func checkNames(t *testing.T, scraped string) {
	for _, file := range []string{"alerts.yaml", "dashboard.json"} {
		text, err := os.ReadFile("../../ops/" + file)
		require.NoError(t, err)
		names := regexp.MustCompile(`\b(kqbatch|messaging)_\w+`).FindAllString(string(text), -1)
		require.NotEmpty(t, names)
		for _, name := range names {
			assert.True(t, regexp.MustCompile(`[\n{,]`+name+`[{=]`).MatchString(scraped), "%s names %s, which is not exported", file, name)
		}
	}
}

func promtool(t *testing.T, args ...string) {
	rig.NeedReal(t) // for promtool's sake
	out, err := exec.Command(rig.Installed("bin/promtool"), args...).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func TestTheAlertsFireWhenTheyShould(t *testing.T) {
	promtool(t, "test", "rules", "../../ops/alerts_test.yaml")
}

func TestEveryQueryOfTheDashboardParses(t *testing.T) {
	text, err := os.ReadFile("../../ops/dashboard.json")
	require.NoError(t, err)
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	require.NoError(t, json.Unmarshal(text, &dashboard))
	require.NotEmpty(t, dashboard.Panels)
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for i, panel := range dashboard.Panels {
		for j, target := range panel.Targets {
			rules += fmt.Sprintf("  - {record: panel%d_%d, expr: %q}\n", i, j, strings.ReplaceAll(target.Expr, "$__rate_interval", "1m"))
		}
	}
	file := filepath.Join(t.TempDir(), "rules.yaml")
	require.NoError(t, os.WriteFile(file, []byte(rules), 0o600))
	promtool(t, "check", "rules", file)
}
