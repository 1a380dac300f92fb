package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/upstream"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

const slowerThan = 50 * time.Millisecond

// mixedRun is one set-up for the same clients.
type mixedRun struct {
	title            string
	reporters, limit int
	slowerThan       time.Duration
	// webIsApart sends the web clients straight to the server, as if the reports had a role of their own.
	webIsApart bool
}

// RunMixed runs page views and reports as one role, through the proxy, with no call of pgslots in either.
func RunMixed(ctx context.Context, dsn string, config Config, results, progress io.Writer) error {
	direct, role, err := openShop(ctx, dsn, Config{Reporters: 1}, progress)
	if err != nil {
		return err
	}
	defer direct.close()
	limit := "limit " + strconv.Itoa(config.Limit)
	runs := []mixedRun{
		{"no reports", 0, pgslots.Unlimited, 0, false},
		{"no limit", config.Reporters, pgslots.Unlimited, 0, false},
		{limit, config.Reporters, config.Limit, 0, false},
		{fmt.Sprintf("%s, slower than %v", limit, slowerThan), config.Reporters, config.Limit, slowerThan, false},
		{limit + " on the reports alone", config.Reporters, config.Limit, 0, true},
	}
	table := display.NewTable("", "web p50", "web p99", "web transactions", "reports finished")
	for i, run := range runs {
		if err := pgslots.SetRoleLimit(ctx, direct.web, role, pgslots.Settings{ActiveLimit: &run.limit, SlowerThan: &run.slowerThan}); err != nil {
			return err
		}
		m, err := run.measure(ctx, dsn, direct.web, config.Duration, newProgress(progress, fmt.Sprintf("Run %d of %d, %s", i+1, len(runs), run.title), config.Duration))
		if err != nil {
			return err
		}
		table.Add(run.title, milliseconds(percentile(m.webLatencies, 50)), milliseconds(percentile(m.webLatencies, 99)),
			strconv.Itoa(len(m.webLatencies)), strconv.Itoa(m.reportsFinished))
	}
	_, err = fmt.Fprintf(results, "\n%d web clients beside %d reporting clients, on one role through the proxy, %v a run:\n\n%s",
		webClients, config.Reporters, config.Duration, table)
	return err
}

// measure starts a new proxy, which knows no statement yet.
func (r mixedRun) measure(ctx context.Context, dsn string, direct *pgxpool.Pool, duration time.Duration, progress *progress) (m measurement, err error) {
	config, err := proxyFor(direct.Config().ConnConfig)
	if err != nil {
		return m, err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return m, err
	}
	serving, stop := context.WithCancel(ctx)
	var served errgroup.Group
	served.Go(func() error { return proxy.Serve(serving, listener, config) })
	defer func() {
		stop()
		err = errors.Join(err, served.Wait())
	}()
	viaProxy := func(c *pgconn.Config) {
		c.Host, c.Port, c.TLSConfig, c.Fallbacks = "127.0.0.1", listener.Addr().(*net.TCPAddr).AddrPort().Port(), nil, nil
	}

	load := workload{Config: Config{Reporters: r.reporters, Duration: duration}, web: direct, unchanged: true}
	if load.reports, err = openPool(ctx, dsn, max(r.reporters, 1), viaProxy); err != nil {
		return m, err
	}
	defer load.reports.Close()
	if !r.webIsApart {
		if load.web, err = openPool(ctx, dsn, webClients, viaProxy); err != nil {
			return m, err
		}
		defer load.web.Close()
	}
	return load.measure(ctx, progress)
}

func proxyFor(server *pgx.ConnConfig) (proxy.Config, error) {
	address, sslMode, _ := upstream.Of(server)
	config := proxy.Config{Upstream: address, Logger: slog.New(slog.DiscardHandler), ShutdownTimeout: time.Second}
	switch sslMode {
	case "verify-ca", "verify-full":
		return config, errors.New("the demo's proxy cannot verify the server's certificate; give --dsn with sslmode=require, or no --dsn")
	case "require":
		config.UpstreamSSLMode = sslMode
	}
	return config, nil
}
