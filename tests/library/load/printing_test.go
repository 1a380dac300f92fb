package load_test

import (
	"encoding/hex"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/load"
)

func TestValuesAndKeysOutliveAwkwardSettings(t *testing.T) {
	t.Parallel()
	db := keysDB(t)
	for _, setting := range h.AwkwardSettings {
		name, value, _ := strings.Cut(setting, "=")
		db.Admin.Exec(fmt.Sprintf("ALTER DATABASE %s SET %s = '%s'", db.Name, name, value))
	}
	type row struct {
		K     float64
		Day   time.Time
		Span  pgtype.Interval
		Bytes []byte
		Texts []*string
		Same  *row `db:"-"`
	}
	const values = `SELECT * FROM (SELECT 1::float8 / 3 AS k, date '2020-02-01' AS day, make_interval(days => -1, hours => 2) AS span,
		decode('00ff', 'hex') AS bytes, ARRAY[NULL, 'NULL'] AS texts) t`
	key := func(r *row) *float64 { return &r.K }
	plan := load.Query(values, load.One("same", load.Query[row](values+" WHERE k = ANY($1)"), key, key, func(p, same *row) { p.Same = same }),
		load.One("other lane", load.Query[row](values+" WHERE k = ANY($1)"), key, key, func(p, same *row) { p.Day = same.Day }))

	sources := map[string]load.Source{}
	for _, mode := range []string{"cache_describe", "exec"} {
		pool := h.Pool(t, db.DSN+"&default_query_exec_mode="+mode, 3)
		tx, err := pool.Begin(t.Context())
		h.Check(t, err)
		defer func() { h.Check(t, tx.Rollback(t.Context())) }()
		for name, source := range map[string]load.Source{"snapshot": load.Snapshot(pool), "read committed": load.ReadCommitted(pool), "tx": load.Tx(tx)} {
			for how, run := range loaders[row]() {
				rows, err := run(t.Context(), source, plan, load.Options{})
				h.Check(t, err)
				r := rows[0].Same
				h.Equal(t, mode+", "+name+", "+how, fmt.Sprint(r.K, " ", rows[0].Day.Format(time.DateOnly), r.Span, hex.EncodeToString(r.Bytes), r.Texts[0], " ", *r.Texts[1]),
					"0.3333333333333333 2020-02-01{7200000000 -1 0 true}00ff<nil> NULL")
			}
		}
		var callers string
		h.Check(t, tx.QueryRow(t.Context(), "SELECT current_setting('datestyle') || current_setting('extra_float_digits')").Scan(&callers))
		h.Equal(t, "the caller's settings", callers, "SQL, DMY-15")
		sources[mode] = load.Snapshot(pool)
	}

	matchesAsTheJoin[string](db, sources, "citext", "piña,PIÑA,fig", "Piña")
	matchesAsTheJoin[time.Time](db, sources, "timestamptz", "2020-02-01T00:00+02,2020-01-31T22:00Z", "2020-01-31T22:00Z")
	text := func(r *keyed[string]) *string { return &r.K }
	padded := load.Query[keyed[string]]("SELECT k FROM (SELECT 'a'::text AS k) t WHERE k = ANY($1)")
	_, err := load.All(t.Context(), sources["exec"],
		load.Query("SELECT 'a'::char(3) AS k", load.One("padded", padded, text, text, func(_, _ *keyed[string]) {})), load.Options{})
	h.ErrorIs(t, err, pgslots.ErrInvalid)
}
