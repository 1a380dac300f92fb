package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/ops/gauges"
)

func metricsCommand() *cli.Command {
	return &cli.Command{
		Name: "metrics", Usage: "serve the queues, destinations and checks to Prometheus",
		Description: "The path is /metrics. Ages, idle holders and bypassers need pg_read_all_stats.\n\n" +
			"Example:\n  pgslots metrics --listen 127.0.0.1:9773",
		Flags: []cli.Flag{&cli.StringFlag{Name: "listen", Value: "127.0.0.1:9773", Usage: "`HOST:PORT` to listen on"}, olderThanFlag()},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			tooLong, err := positiveDuration(cmd, "older-than")
			if err != nil {
				return err
			}
			pool, err := openPool(ctx, cmd, 1, connectionConfig)
			if err != nil {
				return err
			}
			defer pool.Close()
			listener, err := listen(ctx, cmd, "listen")
			if err != nil {
				return err
			}
			h := newHost()
			h.metrics.MustRegister(&gauges.Collector{Pool: pool, Database: databaseOf(pool), TooLong: tooLong, Logger: h.logger})
			return serveRegistry(ctx, listener, h.logger, h.metrics)
		},
	}
}

func databaseOf(pool *pgxpool.Pool) string {
	config := pool.Config().ConnConfig
	return cmp.Or(config.Database, config.User)
}

func serveRegistry(ctx context.Context, listener net.Listener, logger *slog.Logger, registry *prometheus.Registry) error {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metricsHandler(registry))
	logger.Info("serving metrics", "url", "http://"+listener.Addr().String()+"/metrics")
	return serveHTTP(ctx, listener, mux)
}

// metricsHandler goes on after an error, since two names that differ only in what a label cannot carry give the same series.
func metricsHandler(registry *prometheus.Registry) http.Handler {
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 8, ErrorHandling: promhttp.ContinueOnError})
}

func serveHTTP(ctx context.Context, listener net.Listener, handler http.Handler) error {
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
