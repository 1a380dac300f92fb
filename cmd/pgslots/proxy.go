package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/hosted"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

func proxyCommand() *cli.Command {
	return &cli.Command{
		Name:  "proxy",
		Usage: "queue the transactions of clients that cannot be changed",
		Description: "Point a client at the proxy instead of the server; it logs in as itself, so the proxy takes no credentials or --dsn.\n" +
			"SIGTERM or Ctrl-C stops accepting and lets transactions finish. SIGHUP reloads the certificates.\n\n" +
			"Example:\n  pgslots proxy --listen 127.0.0.1:6432 --upstream db.example.com:5432",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "listen", Value: "127.0.0.1:6432", Usage: "`HOST:PORT` to listen on"},
			&cli.StringFlag{Name: "upstream", Usage: "the server's `HOST:PORT`, or the path of its Unix socket"},
			&cli.BoolFlag{Name: "only-work", Value: true, Usage: "let pings and reads of the catalogs pass; with --only-work=false every query takes a slot"},
			&cli.StringFlag{Name: "turn", Value: "0", Usage: "let a connection keep its slot for the transactions that it starts within this `duration`"},
			&cli.StringFlag{Name: "log-waits", Usage: "log each wait that is longer than this `duration`"},
			&cli.StringFlag{Name: "upstream-sslmode", Value: "prefer", Usage: "`mode` towards the server: disable, allow, prefer, require, verify-ca or verify-full"},
			&cli.StringFlag{Name: "upstream-sslrootcert", TakesFile: true, Usage: "`file` of the authorities that sign the server's certificate, or system"},
			&cli.StringFlag{Name: "tls-cert", TakesFile: true, Usage: "make clients use TLS, with the certificate in this `file`"},
			&cli.StringFlag{Name: "tls-key", TakesFile: true, Usage: "`file` of that certificate's key"},
			&cli.BoolFlag{Name: "require-tls", Value: true, Usage: "with --tls-cert, refuse clients that do not use TLS; --require-tls=false admits them"},
			&cli.BoolFlag{Name: "allow-trust", Usage: "admit clients from other hosts whom the server asks for no password"},
			&cli.BoolFlag{Name: "notify-position", Usage: "send a waiting client a notice with its position"},
			&cli.IntFlag{Name: "max-connections", DefaultText: "leave a tenth of the server's to others", Usage: "refuse clients beyond this `number`"},
			&cli.StringFlag{Name: "login-timeout", Value: "30s", Usage: "disconnect a client that has not logged in after this `duration`"},
			&cli.StringFlag{Name: "shutdown-timeout", Value: "30s", Usage: "after SIGTERM, cancel what still runs after this `duration`"},
			&cli.StringFlag{Name: "metrics-listen", Usage: "serve Prometheus metrics and /readyz on this `HOST:PORT`"},
		},
		Action: runProxy,
	}
}

func runProxy(ctx context.Context, cmd *cli.Command) error {
	if cmd.String("upstream") == "" || cmd.IsSet("dsn") {
		return usagef(cmd, "give the server as --upstream HOST:PORT; the proxy takes no --dsn")
	}
	config, err := proxyConfig(cmd)
	if err != nil {
		return err
	}
	if config.Certificate, err = loadCertificate(cmd); err != nil {
		return err
	}
	config.Logger = newLogger()
	config.Reload = reloadOnHangup(cmd, config.Logger)
	return serveProxy(ctx, cmd.String("listen"), config)
}

func serveProxy(ctx context.Context, address string, config proxy.Config) error {
	if os.Getenv("GOMAXPROCS") == "" {
		// Its work comes in scraps, for which a thread on every core spends more time waking than working.
		runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0)/2, 1))
	}
	err := proxy.ListenAndServe(ctx, address, config)
	if errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, hosted.ErrMetricsPort) {
		return fmt.Errorf("%w, and point the application at that\n"+
			"If PgBouncer has this port, leave the application as it is, and point PgBouncer's databases at the proxy's new port", err)
	}
	return err
}

// hangups lasts as long as the process, so that SIGHUP does not end a drain either.
func hangups() <-chan os.Signal {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGHUP)
	return signals
}

func reloadOnHangup(cmd *cli.Command, logger *slog.Logger) <-chan *tls.Certificate {
	requests, reloads := hangups(), make(chan *tls.Certificate)
	go func() {
		for range requests {
			certificate, err := loadCertificate(cmd)
			if err != nil {
				logger.Error("cannot reload the certificate, so the former one stays", "error", err)
			}
			reloads <- certificate
		}
	}()
	return reloads
}

func loadCertificate(cmd *cli.Command) (*tls.Certificate, error) {
	if cmd.String("tls-cert") == "" {
		return nil, nil
	}
	certificate, err := tls.LoadX509KeyPair(cmd.String("tls-cert"), cmd.String("tls-key"))
	if err != nil {
		return nil, fmt.Errorf("cannot use --tls-cert and --tls-key, which must be PEM files with no passphrase: %w", err)
	}
	return &certificate, nil
}

// proxyConfig opens no file.
func proxyConfig(cmd *cli.Command) (proxy.Config, error) {
	config := proxy.Config{
		Upstream: cmd.String("upstream"), UpstreamSSLMode: cmd.String("upstream-sslmode"), UpstreamSSLRootCert: cmd.String("upstream-sslrootcert"),
		AllowPlaintext: !cmd.Bool("require-tls"), AllowTrust: cmd.Bool("allow-trust"), NotifyPosition: cmd.Bool("notify-position"),
		QueueAllQueries: !cmd.Bool("only-work"), MetricsListen: cmd.String("metrics-listen"), MaxConnections: cmd.Int("max-connections"),
	}
	var errs [8]error
	config.LoginTimeout, errs[0] = positiveDuration(cmd, "login-timeout")
	config.ShutdownTimeout, errs[1] = positiveDuration(cmd, "shutdown-timeout")
	config.Turn, errs[2] = durationOr(cmd, "turn", 0)
	if cmd.IsSet("log-waits") {
		config.LogWaits, errs[3] = durationOr(cmd, "log-waits", time.Nanosecond)
	}
	errs[4] = checkAddress(cmd, "listen")
	if cmd.IsSet("metrics-listen") {
		errs[5] = checkAddress(cmd, "metrics-listen")
	}
	if cmd.IsSet("upstream") {
		errs[6] = checkUpstream("upstream", proxy.Config{Upstream: config.Upstream})
	}
	errs[7] = checkUpstream("upstream-sslmode", proxy.Config{Upstream: anyUpstream, UpstreamSSLMode: config.UpstreamSSLMode})
	certificateFile, keyFile := cmd.String("tls-cert"), cmd.String("tls-key")
	switch err := cmp.Or(errs[:]...); {
	case err != nil:
		return config, err
	case cmd.IsSet("max-connections") && config.MaxConnections < 1:
		return config, usagef(cmd, "--max-connections must be at least 1")
	case cmd.IsSet("require-tls") && !config.AllowPlaintext && certificateFile == "":
		return config, usagef(cmd, "--require-tls needs a certificate: give --tls-cert and --tls-key")
	case (certificateFile == "") != (keyFile == ""):
		return config, usagef(cmd, "give both --tls-cert and --tls-key")
	}
	return config, nil
}

// anyUpstream lets the other settings be checked by themselves.
const anyUpstream = "localhost:5432"

func checkUpstream(flag string, config proxy.Config) error {
	if err := config.Check(); err != nil {
		return fmt.Errorf("cannot use --%s: %s", flag, strings.TrimPrefix(err.Error(), "proxy: "))
	}
	return nil
}

// durationOr is positiveDuration for a flag that may be zero.
func durationOr(cmd *cli.Command, flag string, zero time.Duration) (time.Duration, error) {
	if d, err := time.ParseDuration(cmd.String(flag)); err == nil && d == 0 {
		return zero, nil
	}
	return positiveDuration(cmd, flag)
}

func checkAddress(cmd *cli.Command, flag string) error {
	_, port, _ := net.SplitHostPort(cmd.String(flag))
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return usagef(cmd, "--%s must be HOST:PORT, such as 127.0.0.1:6432", flag)
	}
	return nil
}

func listen(ctx context.Context, cmd *cli.Command, flag string) (net.Listener, error) {
	if err := checkAddress(cmd, flag); err != nil {
		return nil, err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", cmd.String(flag))
	if err != nil {
		return nil, fmt.Errorf("%w; choose another --%s", err, flag)
	}
	return listener, nil
}
