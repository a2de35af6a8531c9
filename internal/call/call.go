// Package call lets the context of a call say which batch it is of.
package call

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/logs"
)

// A Context is its parent, and what From returns.
type Context struct {
	context.Context
	Batch    *core.Batch
	Group    string
	Ordering int
	Log      *logs.Logger
	Pushes   Pushes

	shared atomic.Pointer[sync.Map]
	calls  atomic.Int64
}

// Begin starts another call for the batch.
func (c *Context) Begin() {
	c.shared.Store(nil)
	c.calls.Add(1)
}

// Calls returns how many calls of the batch have begun.
func (c *Context) Calls() int64 { return c.calls.Load() }

// Shared returns a map that lasts for one call, or nil if ctx is not of one. The module kqpg uses
// it, and may be older than this one, so keep its signature.
func Shared(ctx context.Context) *sync.Map {
	c, ok := From(ctx)
	if !ok {
		return nil
	}
	c.shared.CompareAndSwap(nil, new(sync.Map))
	return c.shared.Load()
}

// Within returns a context of the same batch that has pushes of its own.
func (c *Context) Within(parent context.Context) *Context {
	within := &Context{Context: parent, Batch: c.Batch, Group: c.Group, Ordering: c.Ordering, Log: c.Log}
	within.calls.Store(c.Calls())
	return within
}

type key struct{}

// Value implements context.Context.
func (c *Context) Value(k any) any {
	if k == (key{}) {
		return c
	}
	return c.Context.Value(k)
}

// From returns the innermost Context of ctx.
func From(ctx context.Context) (*Context, bool) {
	c, ok := ctx.Value(key{}).(*Context)
	return c, ok
}
