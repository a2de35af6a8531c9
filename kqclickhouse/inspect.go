package kqclickhouse

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2"

	"github.com/kqbatch/kqbatch"
)

// A layout is where an insert goes.
type layout struct {
	tables      []table // the sink's own, and then the targets of its materialized views
	settings    clickhouse.Settings
	idColumn    string // empty unless counting by it tells what has been inserted
	expires     bool   // the table has a TTL
	partitioned bool   // and so a block can land in part
}

// A table remembers the tokens of its last blocks.
type table struct {
	name
	replicated bool
	window     uint64        // blocks
	period     time.Duration // 0 for no limit
}

// inspectPeriod is how long a layout is trusted. A view may be added at any time.
const inspectPeriod = time.Minute

// wanted is what every insert needs, as far as the server has these settings. A profile may have other defaults.
var wanted = clickhouse.Settings{
	"insert_deduplicate": 1, "deduplicate_insert": "enable", "async_insert": 0, "max_insert_block_size": 1 << 30,
	"deduplicate_blocks_in_dependent_materialized_views": 1, "materialized_views_ignore_errors": 0,
}

// idExpression is the default of a column that has the id of each row's batch.
const idExpression = "getSetting('insert_deduplication_token')"

func (s *Sink) currentLayout(ctx context.Context) (*layout, error) {
	s.mu.Lock()
	l := s.layout
	fresh := time.Since(s.inspectedAt) < inspectPeriod
	s.mu.Unlock()
	if fresh {
		return l, nil
	}
	l, err := s.inspect(ctx)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.layout = l
	s.inspectedAt = time.Now()
	return l, nil
}

// An inspection collects every reason for which a token would be ignored.
type inspection struct {
	*Sink
	layout
	defaults map[string]string // of the tables' settings
	faults   []error
}

func (s *Sink) inspect(ctx context.Context) (*layout, error) {
	own, err := parseName(s.table)
	if err != nil {
		return nil, kqbatch.Fatal(fmt.Errorf("kqclickhouse: %w", err))
	}
	in := &inspection{Sink: s}
	if own.database == "" {
		err = s.conn.QueryRow(ctx, "SELECT currentDatabase()").Scan(&own.database)
	}
	if err == nil {
		err = in.readSettings(ctx)
	}
	if err == nil {
		err = in.visit(ctx, own, nil)
	}
	switch {
	case err != nil:
		return nil, serverError("inspecting "+quote(own.table), err)
	case len(in.faults) > 0:
		return nil, kqbatch.Fatal(fmt.Errorf("kqclickhouse: %w", errors.Join(in.faults...)))
	}
	return &in.layout, nil
}

func (in *inspection) refuse(format string, args ...any) {
	in.faults = append(in.faults, fmt.Errorf(format, args...))
}

type setting struct {
	Name  string `ch:"name"`
	Value string `ch:"value"`
}

func (in *inspection) readSettings(ctx context.Context) error {
	var ofQueries, ofTables []setting
	err := errors.Join(
		in.conn.Select(ctx, &ofQueries, "SELECT name, value FROM system.settings WHERE name LIKE '%insert%' OR name LIKE '%materialized_views%'"),
		in.conn.Select(ctx, &ofTables, `SELECT name, value FROM system.merge_tree_settings WHERE name = 'non_replicated_deduplication_window'
			UNION ALL SELECT name, value FROM system.replicated_merge_tree_settings WHERE name LIKE 'replicated_deduplication_window%'`))
	in.layout.settings = clickhouse.Settings{}
	for _, s := range ofQueries {
		if value, ok := wanted[s.Name]; ok {
			in.layout.settings[s.Name] = value
		}
	}
	in.defaults = map[string]string{}
	for _, s := range ofTables {
		in.defaults[s.Name] = s.Value
	}
	return err
}

// A description is a row of system.tables.
type description struct {
	engine, clauses, uuid, definition, query string
	viewDatabases, views                     []string
}

// describe reports false for a table that does not exist, or that the login may not see.
func (in *inspection) describe(ctx context.Context, n name) (d description, found bool, err error) {
	err = in.conn.QueryRow(ctx, `SELECT engine, engine_full, toString(uuid), create_table_query, as_select, dependencies_database, dependencies_table
		FROM system.tables WHERE database = ? AND name = ?`, n.database, n.table).
		Scan(&d.engine, &d.clauses, &d.uuid, &d.definition, &d.query, &d.viewDatabases, &d.views)
	if errors.Is(err, sql.ErrNoRows) {
		in.refuse("there is no table %v that this login can see; create it, or GRANT SHOW ON %[1]v", n)
		return d, false, nil
	}
	return d, err == nil, err
}

// A view is a materialized view, as the way in which rows reach its target.
type view struct {
	name
	description
}

// visit checks a table, and then the targets of its views. through is nil for the sink's own.
func (in *inspection) visit(ctx context.Context, n name, through *view) error {
	d, found, err := in.describe(ctx, n)
	if !found {
		return err
	}
	if !strings.HasSuffix(d.engine, "MergeTree") {
		in.refuse("%v has the engine %s, which ignores the token; insert into a table of the MergeTree family", n, d.engine)
		return nil
	}
	columns, err := in.columnsOf(ctx, n)
	if err == nil {
		err = in.checkPartitionKey(ctx, n, columns, through)
	}
	if err != nil {
		return err
	}
	if through == nil {
		in.findIDColumn(d, columns)
	}
	if slices.ContainsFunc(in.tables, func(t table) bool { return t.name == n }) {
		return nil
	}
	in.tables = append(in.tables, in.windowOf(n, d))
	for i := range d.views {
		v := &view{name: name{d.viewDatabases[i], d.views[i]}}
		v.description, found, err = in.describe(ctx, v.name)
		if found {
			err = in.visit(ctx, targetOf(v.name, v.uuid, v.definition), v)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (in *inspection) windowOf(n name, d description) table {
	number := func(setting string) uint64 {
		text := in.defaults[setting]
		if own := regexp.MustCompile(`\b` + setting + ` = '?(\d+)`).FindStringSubmatch(d.clauses); own != nil {
			text = own[1]
		}
		value, _ := strconv.ParseUint(text, 10, 63) // and 0 is refused
		return value
	}
	const mend = "%v would ignore the token, and take a batch twice; run: ALTER TABLE %[1]v MODIFY SETTING %s = %d"
	t := table{name: n, replicated: strings.HasPrefix(d.engine, "Replicated") || strings.HasPrefix(d.engine, "Shared")}
	window := "non_replicated_deduplication_window"
	if t.replicated {
		window = "replicated_deduplication_window"
		t.period = time.Duration(min(number(window+"_seconds"), 1<<32)) * time.Second
	}
	t.window = number(window)
	if t.window == 0 {
		in.refuse(mend, n, window, 10_000)
	}
	if t.replicated && t.period == 0 {
		in.refuse(mend, n, window+"_seconds", 7*24*3600)
	}
	return t
}

type columnInfo struct {
	Name        string `ch:"name"`
	Type        string `ch:"type"`
	Kind        string `ch:"default_kind"`
	Expression  string `ch:"default_expression"`
	InPartition uint8  `ch:"is_in_partition_key"`
}

func (in *inspection) columnsOf(ctx context.Context, n name) (columns []columnInfo, err error) {
	err = in.conn.Select(ctx, &columns, "SELECT name, type, default_kind, default_expression, is_in_partition_key FROM system.columns WHERE database = ? AND table = ?", n.database, n.table)
	return columns, err
}

// checkPartitionKey refuses one that is made from the clock. through is nil for the sink's own table.
func (in *inspection) checkPartitionKey(ctx context.Context, n name, columns []columnInfo, through *view) error {
	expressions := map[string]string{} // of the columns that the server fills in
	for _, c := range columns {
		if c.Kind == "MATERIALIZED" || through != nil {
			expressions[c.Name] = c.Expression
		}
	}
	if through != nil {
		given, err := in.columnsOf(ctx, through.name)
		if err != nil {
			return err
		}
		for _, c := range given {
			delete(expressions, c.Name)
		}
		maps.Copy(expressions, selected(through.query))
	}
	dated := fromTheClock(expressions)
	for _, c := range columns {
		if c.InPartition == 0 || !dated[c.Name] {
			continue
		}
		mend := fmt.Sprintf("ALTER TABLE %v MODIFY COLUMN", n)
		if through != nil {
			mend = fmt.Sprintf("ALTER TABLE %v MODIFY QUERY", through.name)
		}
		in.refuse("%v is partitioned by %s, which it takes from the clock, so a batch that comes again may land in another partition; use the message's time instead, with %s", n, quote(c.Name), mend)
	}
	return nil
}

// findIDColumn looks for a column by which the rows of a batch can be counted.
func (in *inspection) findIDColumn(d description, columns []columnInfo) {
	if !slices.Contains([]string{"MergeTree", "ReplicatedMergeTree", "SharedMergeTree"}, d.engine) { // the others merge rows away
		return
	}
	for _, c := range columns {
		if c.Kind == "MATERIALIZED" && c.Expression == idExpression && slices.Contains([]string{"String", "LowCardinality(String)"}, c.Type) {
			in.idColumn = c.Name
		}
	}
	in.expires = strings.Contains(d.clauses, " TTL ")
	in.partitioned = strings.Contains(d.clauses, " PARTITION BY ")
}
