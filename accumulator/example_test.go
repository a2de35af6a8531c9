package accumulator_test

import (
	"fmt"
	"time"

	"github.com/kqbatch/kqbatch/accumulator"
)

func Example() {
	acc := accumulator.New(accumulator.Config[string]{Count: 2, Wait: time.Second})
	now := time.Now()
	acc.Add(now, "a", "b", "c")

	for _, at := range []time.Time{now, now, now.Add(time.Second)} {
		batch, ok := acc.Cut(at)
		fmt.Println(batch.Items, ok)
	}
	// Output:
	// [a b] true
	// [] false
	// [c] true
}
