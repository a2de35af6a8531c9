// Package test is kqbatch's black-box suite. It runs on kfake, or on the brokers
// that KQBATCH_BROKERS names. Each consumer runs behind a tap, and each test ends
// with a check of every commit that it sent.
package test
