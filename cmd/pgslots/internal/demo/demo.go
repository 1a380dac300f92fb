// Package demo measures what a limit on reports does for the web transactions beside them.
package demo

import (
	"context"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots"
)

const webClients = 4

// Config sizes the demo.
type Config struct {
	Limit     int
	Reporters int
	Duration  time.Duration
}

// Run fills the scratch database at dsn, runs the workload twice, and writes the comparison to results.
func Run(ctx context.Context, dsn string, config Config, results, progress io.Writer) error {
	load, role, err := openShop(ctx, dsn, config, progress)
	if err != nil {
		return err
	}
	defer load.close()
	titles := [2]string{"no limit", "limit " + strconv.Itoa(config.Limit)}
	var runs [2]measurement
	for i, limit := range [2]int{pgslots.Unlimited, config.Limit} {
		if err := pgslots.SetRoleLimit(ctx, load.web, role, pgslots.Settings{ActiveLimit: &limit}); err != nil {
			return err
		}
		title := fmt.Sprintf("Run %d of 2, %s", i+1, titles[i])
		if runs[i], err = load.measure(ctx, newProgress(progress, title, config.Duration)); err != nil {
			return err
		}
	}

	table := display.NewTable("", titles[0], titles[1])
	table.Add("web p50", milliseconds(percentile(runs[0].webLatencies, 50)), milliseconds(percentile(runs[1].webLatencies, 50)))
	table.Add("web p99", milliseconds(percentile(runs[0].webLatencies, 99)), milliseconds(percentile(runs[1].webLatencies, 99)))
	table.Add("web transactions", strconv.Itoa(len(runs[0].webLatencies)), strconv.Itoa(len(runs[1].webLatencies)))
	table.Add("reports finished", strconv.Itoa(runs[0].reportsFinished), strconv.Itoa(runs[1].reportsFinished))
	table.Add("most reports active at once", strconv.Itoa(runs[0].mostActive), strconv.Itoa(runs[1].mostActive))
	_, err = fmt.Fprintf(results, "\n%d web clients beside %d reporting clients, %v a run:\n\n%s",
		webClients, config.Reporters, config.Duration, table)
	return err
}

// openShop fills the database, and connects the clients. It also returns their role.
func openShop(ctx context.Context, dsn string, config Config, progress io.Writer) (load workload, role string, err error) {
	load.Config = config
	if load.web, err = openPool(ctx, dsn, webClients); err != nil {
		return load, "", err
	}
	if load.reports, err = openPool(ctx, dsn, config.Reporters); err != nil {
		load.web.Close()
		return load, "", err
	}
	_, _ = fmt.Fprintln(progress, "Creating a shop with 20,000 customers and 200,000 orders")
	if _, err = load.web.Exec(ctx, createShop); err == nil {
		err = load.web.QueryRow(ctx, "SELECT current_user").Scan(&role)
	}
	if err != nil {
		load.close()
	}
	return load, role, err
}

// openPool opens every connection at once, so that logging in is no part of a measurement.
func openPool(ctx context.Context, dsn string, size int, adjust ...func(*pgconn.Config)) (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig(dsn)
	if err != nil {
		return nil, err
	}
	// Each client stands for a process of its own, so all must be able to wait in the database, which half of a pool may.
	config.MaxConns = 2 * int32(size) //nolint:gosec // bounded by the command
	// Neither the disk nor parallel workers should decide the outcome.
	config.ConnConfig.RuntimeParams["synchronous_commit"] = "off"
	config.ConnConfig.RuntimeParams["max_parallel_workers_per_gather"] = "0"
	for _, change := range adjust {
		change(&config.ConnConfig.Config)
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	opened := make([]*pgxpool.Conn, 0, size)
	for len(opened) < size && err == nil {
		var conn *pgxpool.Conn
		if conn, err = pool.Acquire(ctx); err == nil {
			opened = append(opened, conn)
		}
	}
	for _, conn := range opened {
		conn.Release()
	}
	if err != nil {
		pool.Close()
		return nil, fmt.Errorf("opening connection %d of %d (--reporters sets how many): %w", len(opened)+1, size, err)
	}
	return pool, nil
}

func milliseconds(d time.Duration) string {
	return fmt.Sprintf("%.1f ms", float64(d)/float64(time.Millisecond))
}
