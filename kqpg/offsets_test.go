package kqpg

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// fromBits returns the set that has each offset whose bit is set.
func fromBits(bits uint32) offsets {
	var spans []span
	for _, i := range rand.Perm(32) {
		if bits>>i&1 == 1 {
			spans = append(spans, span{int64(i), int64(i) + 1})
		}
	}
	return merged(spans)
}

func TestOffsetsAgreeWithABitmap(t *testing.T) {
	dice := rand.New(rand.NewPCG(1, 1))
	for range 5000 {
		a, b := dice.Uint32()|dice.Uint32(), dice.Uint32()&dice.Uint32()
		if dice.IntN(2) == 0 {
			a, b = b, a
		}
		offset := dice.IntN(32)
		switch {
		case !slices.Equal(fromBits(a).union(fromBits(b)), fromBits(a|b)):
			t.Fatalf("the union of %b and %b", a, b)
		case !slices.Equal(fromBits(a).minus(fromBits(b)), fromBits(a&^b)):
			t.Fatalf("%b minus %b", a, b)
		case fromBits(a).contains(int64(offset)) != (a>>offset&1 == 1):
			t.Fatalf("%d in %b", offset, a)
		}
	}
}
