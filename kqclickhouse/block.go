package kqclickhouse

import (
	"errors"
	"fmt"

	"github.com/ClickHouse/clickhouse-go/v2/lib/column"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
	"github.com/ClickHouse/clickhouse-go/v2/lib/proto"

	"github.com/kqbatch/kqbatch"
)

// oneBlock keeps the rows together. Each block gets a token of its own, so those of a replay would not match.
type oneBlock struct {
	driver.Batch
	spoiled bool
}

func (*oneBlock) Flush() error { return nil }
func (*oneBlock) Send() error  { return nil }
func (*oneBlock) Close() error { return nil }

func (b *oneBlock) Append(values ...any) error {
	return b.add(func() error { return b.Batch.Append(values...) })
}

func (b *oneBlock) AppendStruct(row any) error {
	return b.add(func() error { return b.Batch.AppendStruct(row) })
}

// add blames only the first row that fails. The driver would give that row's error for every later one.
func (b *oneBlock) add(appendRow func() error) error {
	if b.spoiled {
		return kqbatch.ErrNotAttempted
	}
	err := appendRow()
	b.spoiled = err != nil
	refused, ok := errors.AsType[*proto.BlockError](err)
	if !ok || refused.ColumnName == "" || errors.As(refused.Err, new(*column.ColumnConverterError)) { // which names only types
		return err
	}
	return &unquoted{fmt.Sprintf("kqclickhouse: the column %q does not take the row's value", refused.ColumnName), err}
}
