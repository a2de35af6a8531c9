package kqbatch

import (
	"math"
	"strings"
)

func squeeze(text string) string { return strings.ToLower(strings.Join(strings.Fields(text), "")) }

var separators = strings.NewReplacer("_", "", "-", "", ".", "")

// bare returns a name without its case, spaces and separators.
func bare(name string) string { return separators.Replace(squeeze(name)) }

// nearest returns the choice that the fewest edits turn text into, and their number.
// Case, spaces and separators do not count.
func nearest(text string, choices []string) (best string, distance int) {
	text = bare(text[:min(len(text), 100)])
	distance = math.MaxInt
	for _, choice := range choices {
		if d := edits(text, bare(choice)); d < distance {
			best = choice
			distance = d
		}
	}
	return best, distance
}

// edits counts the letters to insert, delete, replace or swap with a neighbour.
func edits(a, b string) int {
	d := make([][]int, len(a)+1)
	for i := range d {
		d[i] = make([]int, len(b)+1)
		for j := range d[i] {
			switch {
			case i == 0 || j == 0:
				d[i][j] = i + j
			case a[i-1] == b[j-1]:
				d[i][j] = d[i-1][j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				d[i][j] = 1 + min(d[i-2][j-2], d[i-1][j], d[i][j-1])
			default:
				d[i][j] = 1 + min(d[i-1][j-1], d[i-1][j], d[i][j-1])
			}
		}
	}
	return d[len(a)][len(b)]
}
