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
	// tenantQuery sleeps, so that the outcome depends on the line and not on the machine.
	tenantQuery = "SELECT pg_sleep(0.03)"
	quietPause  = 100 * time.Millisecond
)

// RunTenants compares what quiet tenants wait beside a noisy one: first come first served, with turns, and with a key limit.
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
	keyLimit := max(config.Limit/2, 1)
	runs := []struct {
		title    string
		settings pgslots.Settings
	}{
		{"no keys", pgslots.Settings{ActiveLimit: &config.Limit}},
		{"keys take turns", pgslots.Settings{KeyFrom: new("pgslots.key")}},
		{"key limit " + strconv.Itoa(keyLimit), pgslots.Settings{KeyLimit: &keyLimit}},
	}
	table := display.NewTable("", "quiet p50", "quiet p99", "noisy p50", "queries finished")
	for i, run := range runs {
		if err := pgslots.SetRoleLimit(ctx, pool, role, run.settings); err != nil {
			return err
		}
		_, _ = fmt.Fprintf(progress, "Run %d of %d, %s\n", i+1, len(runs), run.title)
		quiet, noisy, err := measureTenants(ctx, pool, config)
		if err != nil {
			return err
		}
		table.Add(run.title, milliseconds(percentile(quiet, 50)), milliseconds(percentile(quiet, 99)), milliseconds(percentile(noisy, 50)),
			strconv.Itoa(len(quiet)+len(noisy)))
	}
	_, err = fmt.Fprintf(results, "\nThe latency of a 30 ms query, for %d quiet tenants beside one with %d clients, under a limit of %d, %v a run:\n\n%s",
		quietTenants, config.Reporters, config.Limit, config.Duration, table)
	return err
}

// measureTenants lets the queries under way run out, so that the slowest count too.
func measureTenants(ctx context.Context, pool *pgxpool.Pool, config Config) (quiet, noisy []time.Duration, err error) {
	group, ctx := errgroup.WithContext(ctx)
	until := time.Now().Add(config.Duration)
	var mu sync.Mutex
	client := func(tenant string, pause time.Duration, latencies *[]time.Duration) {
		group.Go(func() error {
			for time.Now().Before(until) {
				time.Sleep(pause)
				started := time.Now()
				if err := pgslots.BeginFunc(ctx, pool, pgslots.Options{Key: tenant}, func(tx pgx.Tx) error {
					_, err := tx.Exec(ctx, tenantQuery)
					return err
				}); err != nil {
					return err
				}
				mu.Lock()
				*latencies = append(*latencies, time.Since(started))
				mu.Unlock()
			}
			return nil
		})
	}
	for range config.Reporters {
		client("noisy", 0, &noisy)
	}
	for i := range quietTenants {
		client(fmt.Sprint("quiet ", i), quietPause, &quiet)
	}
	err = group.Wait()
	return quiet, noisy, err
}

func percentile(latencies []time.Duration, p int) time.Duration {
	if len(latencies) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(latencies))[(len(latencies)-1)*p/100]
}
