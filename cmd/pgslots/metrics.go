package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"os"
	"time"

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
			pool, err := openPool(ctx, cmd, 1)
			if err != nil {
				return err
			}
			defer pool.Close()
			listener, err := listen(ctx, cmd, "listen")
			if err != nil {
				return err
			}
			logger, config := slog.New(slog.NewTextHandler(os.Stderr, nil)), pool.Config().ConnConfig
			return serveMetrics(ctx, listener, logger, &gauges.Collector{Pool: pool, Database: cmp.Or(config.Database, config.User), TooLong: tooLong, Logger: logger})
		},
	}
}

func serveMetrics(ctx context.Context, listener net.Listener, logger *slog.Logger, collector prometheus.Collector) error {
	registry := prometheus.NewRegistry()
	if err := registry.Register(collector); err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 8}))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	logger.Info("serving metrics", "url", "http://"+listener.Addr().String()+"/metrics")
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
