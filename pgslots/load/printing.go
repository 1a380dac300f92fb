package load

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/interrupt"
)

// On a connection that reads text, pgx understands only PostgreSQL's default formats, and others round floats. A load sets
// those formats before Setup, which may choose others.

// swapFormatsSQL gives settings the values in $2, and returns those that it changed, with what they were and are. With $3 it
// takes only those that still have these values.
const swapFormatsSQL = `SELECT * FROM (
		SELECT name, pg_catalog.current_setting(name) AS was, pg_catalog.set_config(name, value, true) AS now
		FROM ROWS FROM (pg_catalog.unnest($1::text[]), pg_catalog.unnest($2::text[]), pg_catalog.unnest($3::text[])) s (name, value, expected)
		WHERE expected IS NULL OR expected = pg_catalog.current_setting(name)) s
	WHERE was <> now`

// changedFormats are the settings that a load has changed in its caller's transaction.
type changedFormats struct{ names, were, are []string }

func swapFormats(ctx context.Context, db querier, names, values, expected []string) (changed changedFormats, err error) {
	if len(names) == 0 || !readsText(db) {
		return changed, nil
	}
	rows, _ := db.Query(ctx, swapFormatsSQL, names, values, expected)
	var name, was, now string
	_, err = pgx.ForEachRow(rows, []any{&name, &was, &now}, func() error {
		changed = changedFormats{append(changed.names, name), append(changed.were, was), append(changed.are, now)}
		return nil
	})
	return changed, err
}

// restore leaves alone what Setup or the plan has set since. A failed transaction takes the settings with it.
func (c changedFormats) restore(ctx context.Context, db querier) error {
	if conn := connOf(db).PgConn(); conn.IsClosed() || conn.TxStatus() != 'T' {
		return nil
	}
	ctx, cancel := interrupt.CleanupContext(ctx)
	defer cancel()
	_, err := swapFormats(ctx, db, c.names, c.were, c.are)
	return err
}
