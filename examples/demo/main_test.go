package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDemoChecksBothModes(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), &out, "", 3210))
	assert.Equal(t, 2, strings.Count(out.String(), " 0 lost, 0 repeated"))
	assert.Contains(t, out.String(), "times the clamped rate")
	assert.Regexp(t, `ids made of offsets .* 0 lost, [1-9]\d* duplicates\nRepeatable .* 0 lost, 0 duplicates`, out.String())
	assert.NotContains(t, out.String(), "\r", "a progress bar is for a terminal")
}
