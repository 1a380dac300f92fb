package demo

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots"
)

const (
	quietTenants = 3
	quietPause   = 100 * time.Millisecond
	// The queries sleep, so that the outcome depends on the line and not on the machine.
	shortQuery, longQuery = 30 * time.Millisecond, 500 * time.Millisecond
)

// tenantsRun has the latencies of the quiet tenants, and of the two busy ones.
type tenantsRun struct{ quiet, short, long []time.Duration }

// RunTenants compares what tenants with unequal transactions get: first come first served, and with keys.
func RunTenants(ctx context.Context, dsn string, config Config, results, progress io.Writer) error {
	pool, err := openPool(ctx, dsn, config.Reporters+quietTenants)
	if err != nil {
		return err
	}
	defer pool.Close()
	var role string
	if err := pool.QueryRow(ctx, "SELECT current_user").Scan(&role); err != nil {
		return err
	}
	runs := []struct {
		title    string
		settings pgslots.Settings
	}{
		{"no keys", pgslots.Settings{ActiveLimit: &config.Limit}},
		{"with keys", pgslots.Settings{KeyFrom: new("pgslots.key")}},
	}
	table := display.NewTable("", "quiet p50", "quiet p99", "short queries", "long queries", "short's slot time")
	for i, run := range runs {
		if err := pgslots.SetRoleLimit(ctx, pool, role, run.settings); err != nil {
			return err
		}
		_, _ = fmt.Fprintf(progress, "Run %d of %d, %s\n", i+1, len(runs), run.title)
		got, err := measureTenants(ctx, pool, config)
		if err != nil {
			return err
		}
		short, long := time.Duration(len(got.short))*shortQuery, time.Duration(len(got.long))*longQuery
		table.Add(run.title, milliseconds(percentile(got.quiet, 50)), milliseconds(percentile(got.quiet, 99)),
			strconv.Itoa(len(got.short)), strconv.Itoa(len(got.long)), fmt.Sprintf("%d%%", 100*short/max(short+long, 1)))
	}
	_, err = fmt.Fprintf(results, "\nTwo busy tenants with %d clients between them, one with queries of %v and one of %v, under a limit of %d.\n"+
		"Beside them, %d quiet tenants send a short query now and then. %v a run:\n\n%s",
		config.Reporters, shortQuery, longQuery, config.Limit, quietTenants, config.Duration, table)
	return err
}

// measureTenants lets the quiet tenants' last queries run out, so that their slowest count too.
func measureTenants(ctx context.Context, pool *pgxpool.Pool, config Config) (run tenantsRun, err error) {
	group, ctx := errgroup.WithContext(ctx)
	until := time.Now().Add(config.Duration)
	var mu sync.Mutex
	client := func(tenant string, query, pause time.Duration, latencies *[]time.Duration) {
		group.Go(func() error {
			for time.Now().Before(until) {
				time.Sleep(pause)
				started := time.Now()
				if err := pgslots.BeginFunc(ctx, pool, pgslots.Options{Key: tenant}, func(tx pgx.Tx) error {
					_, err := tx.Exec(ctx, "SELECT pg_sleep($1)", query.Seconds())
					return err
				}); err != nil {
					return err
				}
				mu.Lock()
				if pause > 0 || time.Now().Before(until) {
					*latencies = append(*latencies, time.Since(started))
				}
				mu.Unlock()
			}
			return nil
		})
	}
	for i := range config.Reporters {
		if i%2 == 0 {
			client("short", shortQuery, 0, &run.short)
		} else {
			client("long", longQuery, 0, &run.long)
		}
	}
	for i := range quietTenants {
		client(fmt.Sprint("quiet ", i), shortQuery, quietPause, &run.quiet)
	}
	err = group.Wait()
	return run, err
}

func percentile(latencies []time.Duration, p int) time.Duration {
	if len(latencies) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(latencies))[(len(latencies)-1)*p/100]
}
