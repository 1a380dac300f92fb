package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/cmd/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots"
)

func settingsFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "queue-timeout", Usage: "end a wait after this `duration`, such as 30s or 5min; none waits for ever"},
		&cli.StringFlag{Name: "max-waiting", Usage: "refuse newcomers once this `number` wait; none sets no bound"},
		&cli.StringFlag{Name: "idle-timeout", Usage: "disconnect a holder idle in its transaction for this `duration`; none never does"},
	}
}

// configureFunc is pgslots.SetRoleLimit or one of its kin.
type configureFunc func(context.Context, pgslots.Querier, string, pgslots.Settings) error

// configure applies the limit, if it is not nil, and the flags to the role or queue that is the first argument.
func configure(ctx context.Context, cmd *cli.Command, conn *pgx.Conn, apply configureFunc, limit *string) error {
	var settings pgslots.Settings
	var errs [4]error
	settings.ActiveLimit, errs[0] = parseCount("the limit", limit)
	settings.MaxWaiting, errs[1] = parseCount("--max-waiting", flagValue(cmd, "max-waiting"))
	settings.QueueTimeout, errs[2] = parseDuration(ctx, conn, "--queue-timeout", flagValue(cmd, "queue-timeout"))
	settings.IdleTimeout, errs[3] = parseDuration(ctx, conn, "--idle-timeout", flagValue(cmd, "idle-timeout"))
	if err := errors.Join(errs[:]...); err != nil {
		return usagef(cmd, "%w", err)
	}
	if settings == (pgslots.Settings{}) {
		return usagef(cmd, "give at least one setting to change")
	}
	name := argument(cmd, 0)
	if err := apply(ctx, conn, name, settings); err != nil {
		return err
	}

	status, err := pgslots.ReadStatus(ctx, conn)
	for _, q := range status.Queues {
		if q.Name == name {
			fmt.Printf("Queue %s: limit %s, queue timeout %s, max waiting %s, idle timeout %s.\n", display.Text(q.Name),
				display.Count(q.ActiveLimit), display.Timeout(q.QueueTimeout), display.Count(q.MaxWaiting), display.Timeout(q.IdleTimeout))
		}
	}
	if err == nil && !status.Enabled {
		warn(`queuing is off in this database; "pgslots enable" turns it on`)
	}
	return err
}

func flagValue(cmd *cli.Command, name string) *string {
	if !cmd.IsSet(name) {
		return nil
	}
	return new(cmd.String(name))
}

func isNone(text string) bool { return strings.EqualFold(strings.TrimSpace(text), "none") }

func parseCount(what string, text *string) (*int, error) {
	if text == nil {
		return nil, nil
	}
	if isNone(*text) {
		return new(pgslots.Unlimited), nil
	}
	count, err := strconv.ParseInt(strings.TrimSpace(*text), 10, 32)
	if err != nil {
		return nil, fmt.Errorf("%s must be a whole number", what)
	}
	return new(int(count)), nil
}

func parseSize(what string, text *string) (*int64, error) {
	if text == nil {
		return nil, nil
	}
	size, err := humanize.ParseBytes(strings.TrimSpace(*text))
	if err != nil || size > math.MaxInt64 {
		return nil, fmt.Errorf("%s must be a size such as 32MiB or 1GB", what)
	}
	return new(int64(size)), nil
}

// parseDuration leaves the reading to PostgreSQL, so that whatever SQL takes as an interval works here too.
func parseDuration(ctx context.Context, conn *pgx.Conn, what string, text *string) (*time.Duration, error) {
	if text == nil {
		return nil, nil
	}
	number, notNumber := strconv.ParseFloat(strings.TrimSpace(*text), 64)
	switch {
	case isNone(*text) || notNumber == nil && number == 0:
		return new(time.Duration(0)), nil
	case notNumber == nil:
		return nil, fmt.Errorf("%s needs a unit: write %[2]vs, %[2]vms or %[2]vmin", what, number)
	}
	var nanoseconds int64
	err := conn.QueryRow(ctx, "SELECT (extract(epoch FROM $1::interval) * 1e9)::bigint", *text).Scan(&nanoseconds)
	if _, refused := errors.AsType[*pgconn.PgError](err); refused {
		return nil, fmt.Errorf("%s must be a duration such as 30s or 5min", what)
	}
	return new(time.Duration(nanoseconds)), err
}

var spelledUnit = regexp.MustCompile(`\s*(ms|[smh])(ec(ond)?s?|in(ute)?s?|(ou)?rs?)?\s*`)

// positiveDuration reads one of the program's own timings, for which there may be no server to ask.
func positiveDuration(cmd *cli.Command, flag string) (time.Duration, error) {
	d, err := time.ParseDuration(spelledUnit.ReplaceAllString(strings.ToLower(strings.TrimSpace(cmd.String(flag))), "$1"))
	if err != nil || d <= 0 {
		return 0, usagef(cmd, "--%s must be a duration above zero, with its unit, such as 500ms, 30s or 5min", flag)
	}
	return d, nil
}
