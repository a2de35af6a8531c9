package ordered_test

import (
	"fmt"

	"github.com/kqbatch/kqbatch/ordered"
)

func Example() {
	type position = ordered.Position[string]
	q := ordered.New[string]()
	first := q.Dispatch(position{Partition: "orders/0", Offset: 100})
	second := q.Dispatch(position{Partition: "orders/0", Offset: 200})

	q.Finish(second)
	fmt.Println(q.Take())
	q.Finish(first)
	fmt.Println(q.Take())
	// Output:
	// []
	// [{orders/0 100} {orders/0 200}]
}
