package kqbatch

import "fmt"

// An Ordering says which messages may not run at the same time. The promise
// holds within one Consumer: a call that was cut short may overlap the next
// owner's, and a replay takes a key back to older messages.
type Ordering int

const (
	// Unordered lets any batches run at once.
	Unordered Ordering = iota
	// ByPartition starts a message only after every earlier message of its
	// partition is settled or ahead of it in the same batch.
	ByPartition
	// ByKey does the same for each key of a partition. Nil keys are unordered.
	ByKey
)

func (o Ordering) String() string {
	if o < Unordered || o > ByKey {
		return fmt.Sprintf("Ordering(%d)", int(o))
	}
	return [...]string{"Unordered", "ByPartition", "ByKey"}[o]
}

// BatchBy says what one batch may hold.
type BatchBy int

const (
	// Mixed lets partitions that have less than a batch each share one.
	Mixed BatchBy = iota
	// PerTopic lets only partitions of one topic share a batch.
	PerTopic
	// PerPartition gives each batch the messages of one partition.
	PerPartition
)

// Rebalance is how a group moves partitions between its members.
// docs/rebalancing.md has the steps from one to another.
type Rebalance int

const (
	// Eager stops every partition of the group until the slowest member has drained.
	Eager Rebalance = iota
	// Cooperative drains only the partitions that move.
	Cooperative
	// ServerSide does the same with the protocol of KIP-848, in which the broker
	// assigns the partitions and sets the session timeout. It needs Kafka 4.0 or later.
	ServerSide
)

// RetryForever is the MaxRetry that retries a batch until it succeeds or fails permanently.
const RetryForever = -1
