package main

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch/test/rig"
)

func TestDemoChecksBothModes(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), &out, "", 3210))
	assert.Equal(t, 2, strings.Count(out.String(), " 0 lost, 0 repeated"))
	assert.Contains(t, out.String(), "times the clamped rate")
	assert.Regexp(t, `ids made of offsets .* 0 lost, [1-9]\d* duplicates\nRepeatable .* 0 lost, 0 duplicates`, out.String())
	assert.NotContains(t, out.String(), "\r", "a progress bar is for a terminal")
}

func TestDemoServesAHeldPartition(t *testing.T) {
	addrs, err := rig.FreeAddrs(1)
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	result := make(chan error, 1)
	go func() { result <- serve(ctx, io.Discard, addrs[0]) }()
	rig.Until(t, "a partition is held", func() bool {
		response, err := http.Get("http://" + addrs[0] + "/stats")
		if err != nil {
			return false
		}
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body)
		return strings.Contains(string(body), `"held":[{"topic":"orders","partition":3`)
	})
	stop()
	assert.NoError(t, <-result)
}
