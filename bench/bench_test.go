package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheRateDoesNotDependOnWhereTheEdgesFall(t *testing.T) {
	var calls []call // waves of 4 calls, each of 100 messages in 2 s
	for i := range 40 {
		start := float64(i / 4 * 2)
		calls = append(calls, call{start, start + 2, 100})
	}
	for _, edges := range [][2]float64{{0, 20}, {1.9, 4.1}, {2.5, 3}} {
		perSecond, mean := steady(calls, edges[0], edges[1])
		assert.InDelta(t, 200, perSecond, 1e-9)
		assert.InDelta(t, 2, mean, 1e-9)
	}
}

func TestASkippedMessageIsNoticed(t *testing.T) {
	s := newSink(workload{Data: dataset{Partitions: 2, Messages: 20}})
	write(s, []int64{0, 1, 3, 3}, func(offset *int64) (int, int64) { return 1, *offset })
	assert.Equal(t, 1, s.missing(s.reach()))
}

func TestTheMatrixIsWhole(t *testing.T) {
	for _, r := range matrix() {
		assert.Zero(t, r.Data.Messages%(r.Data.stretch()*r.Data.Partitions), "%s does not divide evenly", r.Name)
		for _, c := range r.Contenders {
			assert.True(t, isJava(c) || c == decompression || c == bareLoop || contenders[c] != nil, c)
		}
	}
}

func TestPairedRatiosCancelTheDriftBetweenRounds(t *testing.T) {
	all := results{{"r", "a"}: {{Rate: 2}, {Rate: 22}, {Rate: 180}}, {"r", "b"}: {{Rate: 1}, {Rate: 10}, {Rate: 100}}}
	assert.Equal(t, "1.99 (1.55 to 2.56)", all.paired("r", "a", "b", rate))
}
