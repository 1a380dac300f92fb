package load

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/sqltext"
)

// The server measures each row, and withholds what would not fit: a size checked after decoding is checked too late.
// A measured result has three more columns. The first is NULL where the row is withheld, and the last is its size.
const (
	measureColumns = 3
	// rowOverhead stands for what a row costs beyond its values.
	rowOverhead = 64
)

// The added columns stand beside the query's own, so their names are ones that nobody would choose.
const (
	sizeColumn  = `"pgslots:size"`
	totalColumn = `"pgslots:total"`
	aheadColumn = `"pgslots:ahead"`
)

// sizedSQL adds each row's size. The OFFSETs keep its values from being computed twice.
func sizedSQL(sql, limit string) string {
	return fmt.Sprintf("(SELECT q.*, pg_catalog.octet_length(ROW(q.*)::text)::bigint + %d AS "+sizeColumn+
		" FROM (SELECT * FROM (\n%s\n) q OFFSET 0) q OFFSET 0 LIMIT %s) s", rowOverhead, sqltext.WithoutEnding(sql), limit)
}

// cutSQL returns rows while their running size is within a parameter, and then one withheld row. With stop, the server
// does not work through the rest.
func cutSQL(sql string, parameter int, stop bool) string {
	limit := "ALL"
	if stop {
		limit = fmt.Sprintf("$%d::bigint / %d + 1", parameter, rowOverhead)
	}
	return fmt.Sprintf("SELECT r.*, m."+sizeColumn+" FROM ("+
		"SELECT s.*, pg_catalog.sum(s."+sizeColumn+") OVER (ROWS UNBOUNDED PRECEDING)::bigint AS "+totalColumn+" FROM %s) m "+
		"LEFT JOIN LATERAL (SELECT m.* WHERE m."+totalColumn+" <= $%d::bigint) r ON true "+
		"WHERE m."+totalColumn+" - m."+sizeColumn+" <= $%[2]d::bigint", sizedSQL(sql, limit), parameter)
}

// paddedSQL sends withheld rows ahead of a large one, so that each row of the result stands for at most unit bytes.
// That makes a cursor's FETCH count a bound on bytes.
func paddedSQL(sql string, unit int64) string {
	return fmt.Sprintf("SELECT r.*, m."+sizeColumn+" FROM ("+
		"SELECT s.*, pg_catalog.generate_series((s."+sizeColumn+" - 1) / %d, 0, -1) AS "+aheadColumn+" FROM %s) m "+
		"LEFT JOIN LATERAL (SELECT m.* WHERE m."+aheadColumn+" = 0) r ON true", unit, sizedSQL(sql, "ALL"))
}

// measuredRow hides the added columns from a plan's scan function.
type measuredRow struct {
	pgx.CollectableRow
	width    int
	withheld bool
	bytes    int64
}

func measured(row pgx.CollectableRow) (measuredRow, error) {
	fields, values := row.FieldDescriptions(), row.RawValues()
	m := measuredRow{CollectableRow: row, width: len(fields) - measureColumns}
	m.withheld = values[m.width] == nil
	targets := make([]any, len(fields))
	targets[len(targets)-1] = &m.bytes
	err := row.Scan(targets...)
	return m, err
}

func (m measuredRow) FieldDescriptions() []pgconn.FieldDescription {
	return m.CollectableRow.FieldDescriptions()[:m.width]
}

func (m measuredRow) RawValues() [][]byte { return m.CollectableRow.RawValues()[:m.width] }

func (m measuredRow) Values() ([]any, error) {
	values, err := m.CollectableRow.Values()
	return values[:min(m.width, len(values))], err
}

func (m measuredRow) Scan(targets ...any) error {
	return m.CollectableRow.Scan(append(targets[:len(targets):len(targets)], make([]any, measureColumns)...)...)
}

// meter is the room that the queries of one page share. Running out is no error, which would abort their transactions:
// the rest of the rows are dropped unread, and the page is tried again with fewer roots.
type meter struct {
	room atomic.Int64
	// final says that running out ends the load.
	final bool
	// claim, if set, must cover what has gone of the room that there was at first.
	claim *claim
	first int64
	// overflow is the first query that found no room.
	overflow atomic.Pointer[query]
}

var errNoRoom = errors.New("the page is full")

func (m *meter) bound(q *query) {
	q.args = append(slices.Clip(q.args), m.room.Load())
	q.sql = cutSQL(q.sql, len(q.args), m.final)
	scan, after, then := q.scan, q.after, q.then
	q.scan = func(row pgx.CollectableRow) error {
		sized, err := measured(row)
		if err != nil {
			return err
		}
		q.bytes += sized.bytes
		if room := m.room.Add(-sized.bytes); room < 0 || sized.withheld || !m.claim.cover(m.first-room) {
			m.overflow.CompareAndSwap(nil, q)
			return nil
		}
		return scan(sized)
	}
	if after != nil {
		q.after = func(ctx context.Context, db querier) error {
			if m.overflow.Load() != nil {
				return nil
			}
			return after(ctx, db)
		}
	}
	q.then = func() ([]*query, error) {
		if m.overflow.Load() != nil {
			return nil, errNoRoom
		}
		return then()
	}
}

// refund gives back the room of a query whose rows were dropped.
func (m *meter) refund(q *query) {
	if m != nil {
		m.room.Add(q.bytes)
	}
}
