package logs

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAFloodOfOneErrorHidesNoOther(t *testing.T) {
	var out strings.Builder
	log := New(slog.New(slog.NewTextHandler(&out, nil)))
	for i := range 200 {
		log.Retrying("a batch failed", fmt.Errorf("request %x-7f timed out", i*0x9e3779b1))
		log.Retrying("the limiter failed", errors.New(strings.Repeat("x", i)))
	}
	log.Retrying("a batch failed", errors.New("the table is locked"))
	log.Retrying("commit failed", errors.New("refused"))
	assert.Equal(t, 1, strings.Count(out.String(), "timed out"))
	assert.Equal(t, maxCauses, strings.Count(out.String(), "the limiter failed"))
	assert.Contains(t, out.String(), "the table is locked")
	assert.Contains(t, out.String(), "commit failed")
}
