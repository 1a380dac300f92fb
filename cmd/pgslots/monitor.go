package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"

	"github.com/jackc/pgx/v5"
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
	m, err := monitorFlags(cmd)
	if err != nil {
		return err
	}
	if err := m.open(ctx, cmd, newHost()); err != nil {
		return err
	}
	defer m.close()
	return m.listenAndServe(ctx, func() bool { return true })
}

// watcher is the monitor with its site.
type watcher struct {
	monitor.Monitor
	flags     *cli.Command
	collector gauges.Collector
	site      http.Handler
	// link is empty if the password was given.
	link string
}

func monitorFlags(cmd *cli.Command) (m *watcher, err error) {
	m = &watcher{flags: cmd}
	if m.Keep, err = positiveDuration(cmd, "keep"); err != nil {
		return nil, err
	}
	if m.collector.TooLong, err = positiveDuration(cmd, "older-than"); err != nil {
		return nil, err
	}
	if m.MaxBytes, err = quantity.Size("--max-bytes", cmd.String("max-bytes")); err != nil || m.MaxBytes < 1e6 {
		return nil, usagef(cmd, "--max-bytes must be a size of at least 1MB, such as 64MB or 1GB")
	}
	return m, checkAddress(cmd, "listen")
}

// open takes the first sample. cmd names the database.
func (m *watcher) open(ctx context.Context, cmd *cli.Command, h *host) (err error) {
	// The sampler has a connection to itself, so that no reader can make it miss a wait.
	if m.Sampling, err = openPool(ctx, cmd, 1, monitorConfig); err != nil {
		return err
	}
	if m.Reading, err = openPool(ctx, cmd, 2, monitorConfig); err != nil {
		return err
	}
	database := databaseOf(m.Reading)
	m.Recorder = h.history
	m.Logger, m.collector.Logger, m.collector.Pool, m.collector.Database = h.logger, h.logger, m.Reading, database
	h.metrics.MustRegister(&m.collector, m.Collector(database))
	site := &page.Site{Monitor: &m.Monitor, Database: database, Password: os.Getenv(passwordVariable), Metrics: metricsHandler(h.metrics)}
	m.site, m.link = site.Handler()
	m.Sample(ctx)
	return nil
}

func (m *watcher) close() {
	m.Sampling.Close()
	m.Reading.Close()
}

// listenAndServe is for a process with no proxy, which would otherwise have the port and say when it is ready.
// It goes on from an open port only if start says so.
func (m *watcher) listenAndServe(ctx context.Context, start func() bool) error {
	listener, err := listen(ctx, m.flags, "listen")
	if err != nil {
		return err
	}
	if !start() {
		return listener.Close()
	}
	mux := http.NewServeMux()
	mux.Handle("/", m.site)
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if m.State().ReadErr != nil {
			http.Error(w, "the database cannot be read", http.StatusServiceUnavailable)
		} else {
			_, _ = fmt.Fprintln(w, "ready")
		}
	})
	m.announce(listener.Addr())
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return serveHTTP(ctx, listener, mux) })
	m.Run(ctx)
	return group.Wait()
}

func (m *watcher) announce(address net.Addr) {
	origin := "http://" + reachable(address)
	if m.link != "" {
		// Not in the log, which others may read.
		fmt.Printf("Open the page at %s%s\n", origin, m.link)
		m.Logger.Info("serving the metrics, and the page at the link on standard output", "url", origin+"/metrics")
	} else {
		m.Logger.Info("serving the page and the metrics", "page", origin+"/", "url", origin+"/metrics")
	}
}

// reachable names this machine where a listener has all addresses, since browsers refuse to open those.
func reachable(address net.Addr) string {
	if tcp, ok := address.(*net.TCPAddr); ok && tcp.IP.IsUnspecified() {
		return fmt.Sprint("localhost:", tcp.Port)
	}
	return address.String()
}

// monitorConfig gives the sessions the name by which the views know that they are no part of the workload.
func monitorConfig(cmd *cli.Command) (*pgx.ConnConfig, error) {
	config, err := connectionConfig(cmd)
	if err == nil {
		config.RuntimeParams["application_name"] = "pgslots monitor"
	}
	return config, err
}
