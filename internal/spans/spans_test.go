package spans

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestSetAgreesWithABitmap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			set   Set
			model [64]bool
		)
		draw := func(longest int64) Span {
			from := rapid.Int64Range(0, 60).Draw(t, "from")
			return Span{from, min(63, from+rapid.Int64Range(0, longest).Draw(t, "length"))}
		}
		drawSet := func(member bool) Set {
			var list []Span
			for range rapid.IntRange(0, 5).Draw(t, "spans") {
				span := draw(9)
				list = append(list, span)
				for i := span.From; i < span.To; i++ {
					model[i] = member
				}
			}
			return Of(list)
		}
		t.Repeat(map[string]func(*rapid.T){
			"add all":    func(*rapid.T) { set.AddAll(drawSet(true)) },
			"remove all": func(*rapid.T) { set.RemoveAll(drawSet(false)) },
			"add": func(*rapid.T) {
				span := draw(6)
				set.Add(span)
				for i := span.From; i < span.To; i++ {
					model[i] = true
				}
			},
			"clip": func(*rapid.T) {
				span := draw(60)
				set.Clip(span)
				for i := range int64(len(model)) {
					model[i] = model[i] && i >= span.From && i < span.To
				}
			},
			"": func(t *rapid.T) {
				for i := range int64(len(model)) {
					next := i
					for model[next] {
						next++
					}
					require.Equal(t, model[i], set.Contains(i))
					require.Equal(t, next, set.Next(i))
				}
				for i, span := range set {
					require.Less(t, span.From, span.To)
					require.True(t, i == 0 || set[i-1].To < span.From)
				}
			},
		})
	})
}
