package govern

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/pgcall"
)

const (
	// answerTimeout is how long the server may be silent. The server allows the governor's session as long.
	answerTimeout = 10 * time.Second
	// largestLimit bounds the governor's share of the lock table, since each withheld slot is a lock.
	largestLimit = 1000

	// pinSearchPath is for the sessions that run no SQL of the user's.
	pinSearchPath = "SET search_path = pg_catalog"
	admittedSQL   = "(coalesce(pg_catalog.current_setting('pgslots.admission', true), '') OPERATOR(pg_catalog.<>) '')"
)

var errIndirect = errors.New("the governor needs a connection to the server itself, not through a pooler or the proxy")

// connect opens a session with those settings. Behind a pooler, withheld slots would outlive the governor, and behind the
// proxy its statements would wait in a queue themselves.
func (g *governor) connect(ctx context.Context, settings string) (*pgx.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	conn, err := pgx.ConnectConfig(ctx, g.connection)
	if err != nil {
		return nil, err
	}
	if admit.IsProxied(conn.PgConn()) {
		err = errIndirect
	} else if err = admit.CheckSession(ctx, conn.PgConn(), &g.connection.Config); errors.Is(err, admit.ErrPooled) {
		err = errIndirect
	} else if err == nil {
		_, err = conn.Exec(ctx, "SET default_transaction_isolation = 'read committed'; "+settings)
	}
	if err != nil {
		interrupt.Close(ctx, conn.PgConn())
		return nil, err
	}
	return conn, nil
}

// awaitServer checks the server once it is there, since a service may start before its database.
func (g *governor) awaitServer(ctx context.Context) error {
	for {
		err := g.checkServer(ctx)
		if !pgcall.IsAway(err) {
			return err
		}
		g.report(slog.LevelWarn, "cannot reach the server; trying again", "error", err)
		if !interrupt.Sleep(ctx, retryInterval) {
			return nil
		}
	}
}

// checkServer finds what no later try would mend.
func (g *governor) checkServer(ctx context.Context) error {
	conn, err := g.connect(ctx, pinSearchPath)
	if err != nil {
		return err
	}
	defer interrupt.Close(ctx, conn.PgConn())
	if err := g.checkQueue(ctx, conn); err != nil {
		return err
	}
	for _, s := range g.sensors {
		if err := g.checkSensor(ctx, s); err != nil {
			return fmt.Errorf("cannot use %s: %w", s.title, err)
		}
	}
	return nil
}

func (g *governor) checkQueue(ctx context.Context, conn *pgx.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	now, err := census.Read(ctx, conn)
	if err != nil {
		return err
	}
	q, err := now.Queue(g.Queue)
	switch {
	case err != nil:
		return err
	case q.Limit < 0 || q.Limit > largestLimit:
		return invalid(`queue %q needs a limit of at most %d, which is the most that the governor will allow; set it with "pgslots queue alter --active-limit"`, q.Name, largestLimit)
	case g.Floor != nil && *g.Floor > q.Limit:
		return invalid("the floor of %d is above the limit of queue %q, which is %d", *g.Floor, q.Name, q.Limit)
	case g.ReplicaLag > 0 && !now.SeesAll:
		return forbidden("reading the replica lag takes pg_read_all_stats; have a superuser grant it to this role")
	case g.MaxHold == 0:
		return nil
	}
	var maySignal bool
	if err := conn.QueryRow(ctx, `SELECT pg_has_role('pg_signal_backend', 'USAGE') OR coalesce(bool_and(u.role <> 0 AND pg_has_role(u.role, 'USAGE')), false)
		FROM pgslots._users() u WHERE u.queue = $1`, g.Queue).Scan(&maySignal); err != nil || maySignal {
		return err
	}
	return forbidden("ending other roles' holders takes pg_signal_backend; have a superuser grant it to this role")
}

// checkSensor lets a signal pass that only fails or times out, since that may be the very trouble to govern.
func (g *governor) checkSensor(ctx context.Context, s *sensor) error {
	conn, err := g.connect(ctx, s.settings())
	if err != nil {
		return err
	}
	defer interrupt.Close(ctx, conn.PgConn())
	ctx, cancel := context.WithTimeout(ctx, s.timeout+answerTimeout)
	defer cancel()
	// In a transaction, an admission is still there to be seen afterwards.
	if _, err := conn.Exec(ctx, "BEGIN; SET LOCAL pgslots.queue_timeout = '1ms'"); err != nil {
		return err
	}
	var admitted bool
	if _, err = s.read(ctx, conn); err == nil {
		err = conn.QueryRow(ctx, "SELECT "+admittedSQL).Scan(&admitted)
	}
	switch code := pgcall.SQLState(err); {
	case admitted || code == "55Q01" || code == "55Q02":
		return errTakesSlot
	case code == "25006" && s.signal.Percentile:
		return invalid("it runs up to 50 times a second, and so must change nothing, unless its statements are between BEGIN READ WRITE and COMMIT: %w", err)
	case code == "42501":
		return forbidden("%w", err)
	// Classes 42 and 3F are mistakes in the text, or names that do not exist. 0A000 is what the server does not support.
	case errors.Is(err, errNotOneNumber) || errors.Is(err, errNoLag) || code == "0A000" || strings.HasPrefix(code, "42") || strings.HasPrefix(code, "3F"):
		return invalid("%w", err)
	}
	return nil
}
