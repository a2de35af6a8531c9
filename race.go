//go:build race

package kqbatch

// racing says that the race detector is on, and so that this is a test.
const racing = true
