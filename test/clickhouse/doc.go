// Package clickhouse tests kqclickhouse on ClickHouse's engine.
package clickhouse
