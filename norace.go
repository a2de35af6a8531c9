//go:build !race

package kqbatch

const racing = false
