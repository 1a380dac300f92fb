package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

type configurer func(*cli.Command) (*pgx.ConnConfig, error)

// connectionConfig is for a command that runs only SQL of ours.
func connectionConfig(cmd *cli.Command) (*pgx.ConnConfig, error) {
	config, err := plainConfig(cmd)
	if err == nil {
		config.AfterConnect = func(ctx context.Context, conn *pgconn.PgConn) error { return pinSearchPath(ctx, conn, &config.Config) }
	}
	return config, err
}

// pinSearchPath keeps a database's own functions and operators from standing in for built-in ones. Behind a pooler, the setting
// would stay for other clients.
func pinSearchPath(ctx context.Context, conn *pgconn.PgConn, config *pgconn.Config) error {
	if err := admit.CheckSession(ctx, conn, config); admit.IsShared(err) {
		return nil
	} else if err != nil {
		return err
	}
	return conn.Exec(ctx, "SET search_path = pg_catalog").Close()
}

// plainConfig keeps the user's search_path, and sends no query, which the proxy might make wait.
func plainConfig(cmd *cli.Command) (*pgx.ConnConfig, error) {
	if cmd.IsSet("dsn") {
		// An unset shell variable must not send the command to some other database.
		if cmd.String("dsn") == "" {
			return nil, usagef(cmd, "--dsn is empty; give a connection string or leave the flag out")
		}
		return parseDSN("--dsn", cmd.String("dsn"))
	}
	for _, variable := range []string{"PGSLOTS_DSN", "DATABASE_URL"} {
		if dsn := os.Getenv(variable); dsn != "" {
			return parseDSN(variable, dsn)
		}
	}
	return parseDSN("the PG* variables", "")
}

func parseDSN(source, dsn string) (*pgx.ConnConfig, error) {
	config, err := pgx.ParseConfig(dsn)
	if err != nil {
		// The parser's message quotes pieces of the string, and cannot tell which of them is a password.
		if missing, ok := errors.AsType[*fs.PathError](err); ok {
			return nil, fmt.Errorf("cannot use %s: %w", source, missing)
		}
		if dsn == "" {
			return nil, fmt.Errorf("cannot use %s: %w", source, err)
		}
		return nil, fmt.Errorf("%s is not a valid connection string: write postgres://user:password@host:port/database, "+
			"percent-encoding special characters, or host=... user=... dbname=...; check its port, sslmode and service", source)
	}
	if config.ConnectTimeout == 0 {
		config.ConnectTimeout = 10 * time.Second
	}
	if config.RuntimeParams["application_name"] == "" {
		config.RuntimeParams["application_name"] = "pgslots"
	}
	config.RuntimeParams["client_encoding"] = "UTF8"
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	return config, nil
}

// connected makes an action of a function that needs a connection. The server's warnings go to standard error.
func connected(action func(context.Context, *cli.Command, *pgx.Conn) error) cli.ActionFunc {
	return connectedBy(connectionConfig, action)
}

func connectedBy(configure configurer, action func(context.Context, *cli.Command, *pgx.Conn) error) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) error {
		config, err := configure(cmd)
		if err != nil {
			return err
		}
		config.OnNotice = func(_ *pgconn.PgConn, n *pgconn.Notice) {
			if n.SeverityUnlocalized == "WARNING" {
				warn(n.Message)
			} else {
				fmt.Fprintln(os.Stderr, "note:", display.Text(n.Message))
			}
		}
		conn, err := pgx.ConnectConfig(ctx, config)
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close(ctx) }()
		err = action(ctx, cmd, conn)
		if errors.Is(err, pgslots.ErrNotInstalled) {
			return err
		}
		return missingObjects.Classify(err)
	}
}

var missingObjects = pgcall.Errors{"3F000": pgslots.ErrNotInstalled, "42P01": pgslots.ErrNotInstalled, "42703": pgslots.ErrNotInstalled}

func warn(message string) {
	fmt.Fprintln(os.Stderr, "warning:", display.Text(message))
}

func openPool(ctx context.Context, cmd *cli.Command, size int, configure configurer) (*pgxpool.Pool, error) {
	connConfig, err := configure(cmd)
	if err != nil {
		return nil, err
	}
	config, err := pgxpool.ParseConfig(connConfig.ConnString())
	if err != nil {
		return nil, errors.New("the connection string has an invalid pool_ setting")
	}
	config.ConnConfig, config.MaxConns, config.MinConns = connConfig, int32(size), 0 //nolint:gosec // callers bound it
	return pgxpool.NewWithConfig(ctx, config)
}
