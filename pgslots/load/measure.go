package load

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// The server measures each row, and withholds what would not fit: a size checked after decoding is checked too late.
// A measured result has three more columns. The first is NULL where the row is withheld, and the last is its size.
const (
	measureColumns = 3
	// rowOverhead stands for what a row costs beyond its values.
	rowOverhead = 64
)

// sizedSQL adds each row's size. The OFFSETs keep its values from being computed twice.
func sizedSQL(sql string) string {
	return fmt.Sprintf("(SELECT q.*, pg_catalog.octet_length(ROW(q.*)::text)::bigint + %d AS pgslots_bytes "+
		"FROM (SELECT * FROM (\n%s\n) q OFFSET 0) q OFFSET 0) s", rowOverhead, strings.TrimRight(sql, "; \t\r\n"))
}

// cutSQL returns rows while their running size is within a parameter, and then one withheld row.
func cutSQL(sql string, parameter int) string {
	return fmt.Sprintf("SELECT r.*, m.pgslots_bytes FROM ("+
		"SELECT s.*, pg_catalog.sum(s.pgslots_bytes) OVER (ROWS UNBOUNDED PRECEDING)::bigint AS pgslots_total FROM %s) m "+
		"LEFT JOIN LATERAL (SELECT m.* WHERE m.pgslots_total <= $%d::bigint) r ON true "+
		"WHERE m.pgslots_total - m.pgslots_bytes <= $%[2]d::bigint", sizedSQL(sql), parameter)
}

// paddedSQL sends withheld rows ahead of a large one, so that each row of the result stands for at most unit bytes.
// That makes a cursor's FETCH count a bound on bytes.
func paddedSQL(sql string, unit int64) string {
	return fmt.Sprintf("SELECT r.*, m.pgslots_bytes FROM ("+
		"SELECT s.*, pg_catalog.generate_series((s.pgslots_bytes - 1) / %d, 0, -1) AS pgslots_ahead FROM %s) m "+
		"LEFT JOIN LATERAL (SELECT m.* WHERE m.pgslots_ahead = 0) r ON true", unit, sizedSQL(sql))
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
	// overflow is the first query that found no room.
	overflow atomic.Pointer[query]
}

var errNoRoom = errors.New("the page is full")

func (m *meter) bound(q *query) {
	q.args = append(q.args, m.room.Load())
	q.sql = cutSQL(q.sql, len(q.args))
	scan, then := q.scan, q.then
	q.scan = func(row pgx.CollectableRow) error {
		sized, err := measured(row)
		if err != nil {
			return err
		}
		if m.room.Add(-sized.bytes) < 0 || sized.withheld {
			m.overflow.CompareAndSwap(nil, q)
			return nil
		}
		return scan(sized)
	}
	q.then = func() ([]*query, error) {
		if m.overflow.Load() != nil {
			return nil, errNoRoom
		}
		return then()
	}
}
