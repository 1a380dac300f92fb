package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"

	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/waitmetrics"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

func proxyCommand() *cli.Command {
	return &cli.Command{
		Name:  "proxy",
		Usage: "queue the transactions of clients that cannot be changed",
		Description: "Point a client at the proxy instead of the server; it logs in as itself, so the proxy takes no credentials or --dsn.\n" +
			"SIGTERM or Ctrl-C stops accepting and lets transactions finish.\n\n" +
			"Example:\n  pgslots proxy --listen 127.0.0.1:6432 --upstream db.example.com:5432",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "listen", Value: "127.0.0.1:6432", Usage: "`HOST:PORT` to listen on"},
			&cli.StringFlag{Name: "upstream", Usage: "the server's `HOST:PORT`"},
			&cli.StringFlag{Name: "upstream-sslmode", Value: "prefer", Usage: "`mode` towards the server: disable, allow, prefer, require, verify-ca or verify-full"},
			&cli.StringFlag{Name: "upstream-sslrootcert", TakesFile: true, Usage: "`file` of the authorities that sign the server's certificate, or system"},
			&cli.StringFlag{Name: "tls-cert", TakesFile: true, Usage: "offer TLS to clients, with the certificate in this `file`"},
			&cli.StringFlag{Name: "tls-key", TakesFile: true, Usage: "`file` of that certificate's key"},
			&cli.BoolFlag{Name: "require-tls", Usage: "refuse clients that do not use TLS"},
			&cli.BoolFlag{Name: "allow-trust", Usage: "admit clients from other hosts whom the server asks for no password"},
			&cli.BoolFlag{Name: "notify-position", Usage: "send a waiting client a notice with its position"},
			&cli.IntFlag{Name: "max-connections", Value: 2000, Usage: "refuse clients beyond this `number`"},
			&cli.StringFlag{Name: "login-timeout", Value: "30s", Usage: "disconnect a client that has not logged in after this `duration`"},
			&cli.StringFlag{Name: "shutdown-timeout", Value: "30s", Usage: "after SIGTERM, cancel what still runs after this `duration`"},
			&cli.StringFlag{Name: "metrics-listen", Usage: "serve Prometheus metrics of waits on this `HOST:PORT`"},
		},
		Action: runProxy,
	}
}

func runProxy(ctx context.Context, cmd *cli.Command) error {
	config, err := proxyConfig(cmd)
	if err != nil {
		return err
	}
	listener, err := listen(ctx, cmd, "listen")
	if err != nil {
		return err
	}
	if cmd.IsSet("metrics-listen") {
		metricsListener, err := listen(ctx, cmd, "metrics-listen")
		if err != nil {
			return err
		}
		waits := waitmetrics.New("pgslots_proxy", "database", "role")
		config.OnWait = func(database, role string, wait pgslots.Wait) { waits.Record(wait, database, role) }
		go func() {
			if err := serveMetrics(ctx, metricsListener, config.Logger, waits); err != nil {
				config.Logger.Error("cannot serve metrics", "error", err)
			}
		}()
	}
	return proxy.Serve(ctx, listener, config)
}

func proxyConfig(cmd *cli.Command) (proxy.Config, error) {
	config := proxy.Config{
		Upstream: cmd.String("upstream"), UpstreamSSLMode: cmd.String("upstream-sslmode"), UpstreamSSLRootCert: cmd.String("upstream-sslrootcert"),
		RequireTLS: cmd.Bool("require-tls"), AllowTrust: cmd.Bool("allow-trust"), NotifyPosition: cmd.Bool("notify-position"),
		MaxConnections: cmd.Int("max-connections"), Logger: slog.New(slog.NewTextHandler(os.Stderr, nil)),
	}
	var errs [2]error
	config.LoginTimeout, errs[0] = positiveDuration(cmd, "login-timeout")
	config.ShutdownTimeout, errs[1] = positiveDuration(cmd, "shutdown-timeout")
	certificateFile, keyFile := cmd.String("tls-cert"), cmd.String("tls-key")
	switch err := errors.Join(errs[:]...); {
	case err != nil:
		return config, err
	case config.Upstream == "" || cmd.IsSet("dsn"):
		return config, usagef(cmd, "give the server as --upstream HOST:PORT; the proxy takes no --dsn")
	case config.MaxConnections < 1:
		return config, usagef(cmd, "--max-connections must be at least 1")
	case (certificateFile == "") != (keyFile == ""):
		return config, usagef(cmd, "give both --tls-cert and --tls-key")
	case certificateFile != "":
		certificate, err := tls.LoadX509KeyPair(certificateFile, keyFile)
		if err != nil {
			return config, fmt.Errorf("cannot use --tls-cert and --tls-key, which must be PEM files with no passphrase: %w", err)
		}
		config.Certificate = &certificate
	}
	return config, nil
}

func listen(ctx context.Context, cmd *cli.Command, flag string) (net.Listener, error) {
	if _, _, err := net.SplitHostPort(cmd.String(flag)); err != nil {
		return nil, usagef(cmd, "--%s must be HOST:PORT, such as 127.0.0.1:6432", flag)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", cmd.String(flag))
	if err != nil {
		return nil, fmt.Errorf("%w; choose another --%s", err, flag)
	}
	return listener, nil
}
