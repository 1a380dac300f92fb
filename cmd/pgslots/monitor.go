package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/urfave/cli/v3"
	"golang.org/x/sync/errgroup"

	"github.com/pgslots/pgslots/internal/ops/gauges"
	"github.com/pgslots/pgslots/internal/ops/monitor"
	"github.com/pgslots/pgslots/internal/ops/page"
	"github.com/pgslots/pgslots/internal/quantity"
)

// passwordVariable is no flag, because anyone on the machine can read a command line.
const passwordVariable = "PGSLOTS_MONITOR_PASSWORD" //nolint:gosec // the name of a variable

func monitorCommand() *cli.Command {
	return &cli.Command{
		Name: "monitor", Usage: "record who waits, and serve a live page and the metrics",
		Description: "Connect it as pgslots' owner, with pg_read_all_stats. The page shows statements, so it has a password: the one\n" +
			"in " + passwordVariable + ", or else a new one, in a link that is printed. \"pgslots history\" reads the record too.\n\n" +
			"Example:\n  pgslots monitor --listen 127.0.0.1:9774",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "listen", Value: "127.0.0.1:9774", Usage: "`HOST:PORT` to listen on"},
			&cli.StringFlag{Name: "keep", Value: "7d", Usage: "the `duration` for which the history is kept"},
			&cli.StringFlag{Name: "max-bytes", Value: "64MB", Usage: "thin the history's rows to this `size`, keeping each minute's longest waits"},
			olderThanFlag(),
		},
		Action: runMonitor,
	}
}

func runMonitor(ctx context.Context, cmd *cli.Command) error {
	logger := slog.New(slog.NewTextHandler(os.Stderr, nil))
	m, collector := &monitor.Monitor{Logger: logger}, &gauges.Collector{Logger: logger}
	var err error
	if m.Keep, err = positiveDuration(cmd, "keep"); err != nil {
		return err
	}
	if collector.TooLong, err = positiveDuration(cmd, "older-than"); err != nil {
		return err
	}
	if m.MaxBytes, err = quantity.Size("--max-bytes", cmd.String("max-bytes")); err != nil || m.MaxBytes < 1e6 {
		return usagef(cmd, "--max-bytes must be a size of at least 1MB, such as 64MB or 1GB")
	}

	// The sampler has a connection to itself, so that no reader can make it miss a wait.
	if m.Sampling, err = openPool(ctx, cmd, 1, monitorConfig); err != nil {
		return err
	}
	defer m.Sampling.Close()
	if m.Reading, err = openPool(ctx, cmd, 2, monitorConfig); err != nil {
		return err
	}
	defer m.Reading.Close()
	collector.Pool, collector.Database = m.Reading, databaseOf(m.Reading)
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector, m.Collector(collector.Database))

	listener, err := listen(ctx, cmd, "listen")
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	site := &page.Site{Monitor: m, Database: collector.Database, Password: os.Getenv(passwordVariable), Metrics: metricsHandler(registry)}
	handler, link := site.Handler()
	m.Sample(ctx)
	if link != "" {
		// Not in the log, which others may read.
		fmt.Printf("Open the page at %s%s\n", originOf(listener), link)
		logger.Info("serving the metrics, and the page at the link on standard output", "url", originOf(listener)+"/metrics")
	} else {
		logger.Info("serving the page and the metrics", "page", originOf(listener)+"/", "url", originOf(listener)+"/metrics")
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return serveHTTP(ctx, listener, handler) })
	m.Run(ctx)
	return group.Wait()
}

// originOf names this machine where the listener has all addresses, since browsers refuse to open those.
func originOf(listener net.Listener) string {
	if address, ok := listener.Addr().(*net.TCPAddr); ok && address.IP.IsUnspecified() {
		return fmt.Sprint("http://localhost:", address.Port)
	}
	return "http://" + listener.Addr().String()
}

// monitorConfig gives the sessions the name by which the views know that they are no part of the workload.
func monitorConfig(cmd *cli.Command) (*pgx.ConnConfig, error) {
	config, err := connectionConfig(cmd)
	if err == nil {
		config.RuntimeParams["application_name"] = "pgslots monitor"
	}
	return config, err
}
