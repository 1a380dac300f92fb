package load

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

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
		return setUp(ctx, conn, opts)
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
	) d (definition), pg_catalog.regexp_matches(definition, $$current_setting"?\s*\(\s*'+(\w+\.[\w.]+)'$$, 'gi') m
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

var settingRead = regexp.MustCompile(`current_setting"?\s*\(\s*'(\w+\.[\w.]+)'`)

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

var (
	possibleCall = regexp.MustCompile(`(\w+)"?\s*\(`)
	// notCalls spares most plans the look at the catalog.
	notCalls = strings.Fields("any all and array as coalesce count exists from in join lateral not on or over select unnest using values where")
)

// setterSQL says whether a function with one of the names, or any that it calls, seems to make a setting.
const setterSQL = `WITH RECURSIVE called (source) AS (
		SELECT pg_catalog.array_to_string($1::text[] || ''::text, '(') COLLATE "C"
		UNION
		SELECT coalesce(pg_catalog.pg_get_function_sqlbody(p.oid), p.prosrc) COLLATE "C"
		FROM called, pg_catalog.regexp_matches(called.source, $$(\w+)"?\s*\($$, 'g') m, LATERAL (
			SELECT * FROM pg_catalog.pg_proc WHERE proname = ANY (ARRAY[m[1], pg_catalog.lower(m[1])]::name[]) AND oid >= 16384 OFFSET 0) p
		WHERE p.pronamespace IS DISTINCT FROM pg_catalog.to_regnamespace('pgslots'))
	SELECT EXISTS (SELECT FROM called
		WHERE source ~* $$set_config|\mset\s+(local\s|session\s|role\s|time\s*zone\M|search_path\M|"?\w+\.)$$)`

// findSetters narrows the demand to one lane if the plan calls a function that makes a setting.
func (d *demand) findSetters(ctx context.Context, db querier) error {
	var names []string
	for _, sql := range d.shape.queries {
		for _, match := range possibleCall.FindAllStringSubmatch(sql, -1) {
			if !slices.Contains(notCalls, strings.ToLower(match[1])) {
				names = append(names, match[1])
			}
		}
	}
	if d.shape.setsConfig || names == nil {
		return nil
	}
	rows, _ := db.Query(ctx, setterSQL, names)
	sets, err := pgx.CollectOneRow(rows, pgx.RowTo[bool])
	if err != nil {
		return fmt.Errorf("load: cannot tell whether the plan's functions make a setting: %w", err)
	}
	if sets {
		d.width, d.shape.setsConfig = 1, true
	}
	return nil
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

// compareLanes looks for settings that Run's functions have made on some lanes only, and refuses one that the leader does not
// have. It looks at those that are named too.
func (g *Group) compareLanes(ctx context.Context, named []string) (differ bool, err error) {
	if g.reached == 0 || len(g.lanes) < 2 {
		return false, nil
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
		return false, fmt.Errorf("load: cannot compare the settings of the lanes: %w", err)
	}
	for l, lane := range values {
		for i, leaders := range values[0] {
			differ = differ || lane[i] != leaders
			onlyThere := leaders == ""
			if i < len(resultSettings) {
				onlyThere = leaders == g.opening[0][i] && lane[i] != g.opening[l][i]
			}
			if lane[i] != leaders && onlyThere {
				return true, fmt.Errorf("%w: %s is set on some of the group's lanes only; set it in Options.Setup", pgslots.ErrInvalid, names[i])
			}
		}
	}
	return differ, nil
}

// lanesForLoad returns how many lanes a load on the group may use. Not every setting can be found, so once Run has had the
// lanes, only the leader is sure to show a query's rows and their children alike.
func (g *Group) lanesForLoad(ctx context.Context, d demand) (int, error) {
	if len(g.lanes) > 1 {
		if err := d.findSetters(ctx, g.lanes[0].conn); err != nil {
			return 0, err
		}
	}
	if g.reached == 0 && !d.shape.setsConfig {
		return d.width, nil
	}
	_, err := g.compareLanes(ctx, d.shape.settings)
	if err == nil && d.shape.setsConfig {
		err = g.lend(ctx, 1)
	}
	return 1, err
}
