package load

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/pgslots"
)

// setUp runs Options.Setup in a connection's transaction.
func setUp(ctx context.Context, conn *pgx.Conn, opts Options) error {
	if opts.Setup == nil {
		return nil
	}
	if err := opts.Setup(ctx, conn); err != nil {
		return fmt.Errorf("load: the set-up failed: %w", err)
	}
	if conn.PgConn().IsBusy() || conn.PgConn().TxStatus() != 'T' {
		return errors.New("load: the set-up ended its transaction, left rows unread, or hid an error")
	}
	return nil
}

func (g *Group) setUpLanes(ctx context.Context, opts Options) error {
	if opts.Setup == nil {
		return nil
	}
	return g.each(ctx, len(g.lanes), func(ctx context.Context, conn *pgx.Conn, _ int) error {
		return interrupt.Gently(ctx, conn.PgConn().CancelRequest, func(ctx context.Context) error { return setUp(ctx, conn, opts) })
	})
}

// resultSettings are PostgreSQL's own settings that can change what a query gives.
var resultSettings = []string{
	"role", "session_authorization", "row_security", "search_path", "timezone", "datestyle", "intervalstyle", "extra_float_digits",
	"bytea_output", "default_text_search_config",
}

// The server does not list an application's settings, so their names are taken from the policies, views and functions that
// read them. 2077 and 3294 are current_setting.
const applicationSettingsSQL = `SELECT DISTINCT pg_catalog.lower(m[1]) FROM (
		SELECT pg_catalog.pg_get_expr(polqual, polrelid) FROM (
			SELECT DISTINCT ON (polqual::text) polqual, polrelid FROM pg_catalog.pg_policy WHERE polqual::text ~ ':funcid (2077|3294) ') p
		UNION ALL SELECT pg_catalog.pg_get_ruledef(oid) FROM pg_catalog.pg_rewrite WHERE oid >= 16384 AND ev_action::text ~ ':funcid (2077|3294) '
		UNION ALL SELECT prosrc FROM pg_catalog.pg_proc WHERE oid >= 16384 AND prosrc ILIKE '%current_setting%'
		UNION ALL SELECT pg_catalog.pg_get_function_sqlbody(oid) FROM pg_catalog.pg_proc WHERE oid >= 16384 AND prosqlbody::text ~ ':funcid (2077|3294) '
	) d (definition), pg_catalog.regexp_matches(definition, $$current_setting\s*\(\s*'+(\w+\.[\w.]+)'$$, 'gi') m
	WHERE m[1] NOT ILIKE 'pgslots.%'`

func (g *Group) findSettings(ctx context.Context) error {
	// Printing a definition locks its tables, and the savepoint lets go of them.
	names, err := g.lanes[0].ask(ctx, []string{"SAVEPOINT pgslots_settings"}, applicationSettingsSQL)
	if err == nil {
		_, err = g.lanes[0].ask(ctx, []string{"ROLLBACK TO pgslots_settings", "RELEASE pgslots_settings"}, "SELECT")
	}
	if err == nil {
		g.settings = slices.Concat(resultSettings, names)
	}
	return err
}

var settingRead = regexp.MustCompile(`current_setting\s*\(\s*'(\w+\.[\w.]+)'`)

// settingsIn returns the application's settings that a query in lower case reads by name.
func settingsIn(sql string) (names []string) {
	if !strings.Contains(sql, "current_setting") {
		return nil
	}
	for _, match := range settingRead.FindAllStringSubmatch(sql, -1) {
		if !strings.HasPrefix(match[1], "pgslots.") {
			names = append(names, match[1])
		}
	}
	return names
}

func (g *Group) readSettings(ctx context.Context, names []string) ([][]string, error) {
	values := make([][]string, len(g.lanes))
	return values, g.each(ctx, len(g.lanes), func(ctx context.Context, conn *pgx.Conn, i int) (err error) {
		rows, _ := conn.Query(ctx, "SELECT coalesce(pg_catalog.current_setting(name, true), '') FROM pg_catalog.unnest($1::text[]) name", names)
		values[i], err = pgx.CollectRows(rows, pgx.RowTo[string])
		return err
	})
}

// lend notes that the first width lanes may get settings. Not every setting can be found, so the others are not lent again.
func (g *Group) lend(ctx context.Context, width int) (err error) {
	if g.reached == 0 {
		if len(g.lanes) > 1 {
			if g.opening, err = g.readSettings(ctx, resultSettings); err != nil {
				return fmt.Errorf("load: cannot read the settings of the lanes: %w", err)
			}
		}
		g.reached = len(g.lanes)
	}
	g.reached = min(g.reached, width)
	return nil
}

// compareLanes looks for settings that Run's functions have made on some lanes only. lacking names one that the leader does not have.
// It looks at those that are named too.
func (g *Group) compareLanes(ctx context.Context, named []string) (differ bool, lacking string, err error) {
	if g.reached == 0 || len(g.lanes) < 2 {
		return false, "", nil
	}
	if g.settings == nil {
		err = g.findSettings(ctx)
	}
	names := slices.Concat(g.settings, named)
	var values [][]string
	if err == nil {
		values, err = g.readSettings(ctx, names)
	}
	if err != nil {
		return false, "", fmt.Errorf("load: cannot compare the settings of the lanes: %w", err)
	}
	for l, lane := range values {
		for i, leaders := range values[0] {
			differ = differ || lane[i] != leaders
			onlyThere := leaders == ""
			if i < len(resultSettings) {
				onlyThere = leaders == g.opening[0][i] && lane[i] != g.opening[l][i]
			}
			if lane[i] != leaders && onlyThere {
				lacking = names[i]
			}
		}
	}
	return differ, lacking, nil
}

// lanesForLoad returns how many lanes a load on the group may use. Not every setting can be found, so once Run has had the
// lanes, only the leader is sure to show a query's rows and their children alike.
func (g *Group) lanesForLoad(ctx context.Context, d demand) (int, error) {
	if g.reached == 0 && !d.shape.setsConfig {
		return d.width, nil
	}
	_, lacking, err := g.compareLanes(ctx, d.shape.settings)
	if err == nil && d.shape.setsConfig {
		err = g.lend(ctx, 1)
	}
	if lacking != "" {
		err = fmt.Errorf("%w: %s is set on some of the group's lanes only; set it in Options.Setup", pgslots.ErrInvalid, lacking)
	}
	return 1, err
}
