// Package schema installs, upgrades and removes pgslots in a database.
//
// Each call opens a connection of its own, because an install resets session settings. For a pool, pass
// pool.Config().ConnConfig.
package schema

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/sql"
)

// ErrNewer means that a later release of pgslots has upgraded the database, so this one will not touch it.
var ErrNewer = errors.New("pgslots: the installed schema is newer than this release")

// ErrInUse means that transactions hold slots or wait for them, or that the batch queue has messages.
var ErrInUse = errors.New("pgslots: still in use")

// ErrPublished means that a publication would carry what an install or an upgrade adds, which stops the subscribers that
// lack it. Migrate those first, and then call MigratePublisher.
var ErrPublished = errors.New("pgslots: nothing was changed")

const (
	versionTable = "pgslots.schema_version"
	beginSQL     = admit.BeginPlain + "; SET LOCAL statement_timeout = 0; SET LOCAL client_min_messages = warning"
)

// Result says what Migrate did. From is 0 after a first install, and equals To when there was nothing to upgrade.
type Result struct {
	From, To int
	// Warnings name what the installing role was not allowed to set up, and the backups and subscribers that the new
	// tables would stop, each with its cure.
	Warnings []string
}

// Migrate installs pgslots or brings it up to date, in one transaction: an error or a cancelled context changes
// nothing. It is safe to repeat and to run from several processes at once, and keeps limits and grants. It gives
// ErrPublished rather than change tables that a publication carries.
func Migrate(ctx context.Context, config *pgx.ConnConfig) (Result, error) {
	return install(ctx, config, false)
}

// MigratePublisher is Migrate for a database whose subscribers have all been migrated. It only warns of publications.
func MigratePublisher(ctx context.Context, config *pgx.ConnConfig) (Result, error) {
	return install(ctx, config, true)
}

func install(ctx context.Context, config *pgx.ConnConfig, subscribersReady bool) (Result, error) {
	src, err := loadSource()
	if err != nil {
		return Result{}, err
	}
	result := Result{To: len(src.migrations)}
	err = inTransaction(ctx, collectingWarnings(config, &result.Warnings), func(conn *pgx.Conn) error {
		if _, err := conn.Exec(ctx, src.opening(subscribersReady)); err != nil {
			return err
		}
		if err := conn.QueryRow(ctx, "SELECT version FROM "+versionTable).Scan(&result.From); err != nil {
			return err
		}
		// Not tern's Migrator, whose one advisory lock is shared with every other program that uses tern.
		for _, m := range src.migrations[result.From:] {
			if _, err := conn.Exec(ctx, fmt.Sprintf("%s\n;UPDATE %s SET version = %d", m.UpSQL, versionTable, m.Sequence)); err != nil {
				return fmt.Errorf("%s: %w", m.Name, err)
			}
		}
		if _, err := conn.Exec(ctx, src.code); err != nil {
			return err
		}
		if result.From == 0 {
			_, err := conn.Exec(ctx, src.retire)
			return err
		}
		if _, err := conn.Exec(ctx, "COMMIT"); err != nil {
			return err
		}
		// The upgrade stands, whatever becomes of this.
		if _, err := conn.Exec(ctx, beginSQL+"; "+src.retire+"COMMIT"); err != nil {
			result.Warnings = append(result.Warnings, fmt.Sprintf("the earlier release's private functions are still there (%v). Migrate again to remove them.", err))
		}
		return nil
	})
	if err != nil {
		return Result{}, err
	}
	return result, nil
}

// Preflight changes nothing, and returns a warning where Migrate would give ErrPublished. It names the publications and
// the cure.
func Preflight(ctx context.Context, config *pgx.ConnConfig) (warnings []string, err error) {
	src, err := loadSource()
	if err != nil {
		return nil, err
	}
	err = inTransaction(ctx, collectingWarnings(config, &warnings), func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, src.warnIfPublished)
		return err
	})
	return warnings, err
}

func collectingWarnings(config *pgx.ConnConfig, warnings *[]string) *pgx.ConnConfig {
	config = config.Copy()
	config.OnNotice = func(_ *pgconn.PgConn, n *pgconn.Notice) {
		if n.SeverityUnlocalized == "WARNING" {
			*warnings = append(*warnings, strings.TrimSpace(n.Message+". "+n.Hint))
		}
	}
	return config
}

// Version returns the schema version in the database, or 0 where pgslots is not installed.
func Version(ctx context.Context, config *pgx.ConnConfig) (version int, err error) {
	err = inTransaction(ctx, config, func(conn *pgx.Conn) error {
		if found, err := isInstalled(ctx, conn); err != nil || !found {
			return err
		}
		return conn.QueryRow(ctx,
			"SELECT greatest(max(version), pgslots._installed_version()) FROM "+versionTable).Scan(&version)
	})
	return version, err
}

// Uninstall removes pgslots with all its limits, and reports whether it was there. It changes nothing while other
// objects depend on it. Without force it also refuses, with ErrInUse, while anyone holds or waits for a slot, or messages
// are undelivered; with force those waiters get an error, and those messages are lost.
func Uninstall(ctx context.Context, config *pgx.ConnConfig, force bool) (removed bool, err error) {
	src, err := loadSource()
	if err != nil {
		return false, err
	}
	drop, err := fs.ReadFile(sql.Files, "install/uninstall.sql")
	if err != nil {
		return false, err
	}
	err = inTransaction(ctx, config, func(conn *pgx.Conn) error {
		if removed, err = isInstalled(ctx, conn); err != nil || !removed {
			return err
		}
		if _, err := conn.Exec(ctx, src.begin); err != nil {
			return err
		}
		if !force {
			if err := checkUnused(ctx, conn); err != nil {
				return err
			}
		}
		_, err := conn.Exec(ctx, string(drop))
		return err
	})
	return removed && err == nil, err
}

func checkUnused(ctx context.Context, conn *pgx.Conn) error {
	var tickets, messages int
	// The lock keeps producers out until the drop.
	_, err := conn.Exec(ctx, "LOCK pgslots._batch_destination, pgslots._batch_message")
	if err == nil {
		err = conn.QueryRow(ctx, `SELECT (SELECT count(*) FROM pgslots.tickets), coalesce(sum(backlog + leased + dead_letters), 0)::bigint
			FROM pgslots.batch_status`).Scan(&tickets, &messages)
	}
	if err == nil && tickets+messages > 0 {
		return fmt.Errorf("%w: transactions that hold or wait for slots: %d; undelivered messages: %d", ErrInUse, tickets, messages)
	}
	return err
}

func isInstalled(ctx context.Context, conn *pgx.Conn) (found bool, err error) {
	err = conn.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_catalog.pg_tables
		WHERE schemaname = 'pgslots' AND tablename = 'schema_version')`).Scan(&found)
	return found, err
}

// inTransaction leaves a failed transaction to the closing connection.
func inTransaction(ctx context.Context, config *pgx.ConnConfig, work func(*pgx.Conn) error) error {
	config = config.Copy()
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()

	if _, err = conn.Exec(ctx, beginSQL); err == nil {
		err = work(conn)
	}
	if err == nil && conn.PgConn().TxStatus() == 'T' {
		_, err = conn.Exec(ctx, "COMMIT")
	}
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		switch pgErr.Code {
		case "55Q90":
			return fmt.Errorf("%w: %w", ErrNewer, pgErr)
		case "55Q91":
			return fmt.Errorf("%w: %w", ErrPublished, pgErr)
		case "55P03":
			return fmt.Errorf("an open transaction is using pgslots' tables or views; try again when it has ended: %w", pgErr)
		}
	}
	return err
}
