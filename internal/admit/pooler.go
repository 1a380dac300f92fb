package admit

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/interrupt"
)

// A session's locks and settings are safe only on a backend that serves one client and ends with it. Where the backend has the
// process id that the login named, and sees the client's own port, nothing is in between. Otherwise something is, but NAT changes
// the port as a pooler does, and Neon's endpoint the process id too. Then a trial login shows how backends are treated. Without
// proof, a session counts as shared.

const (
	// BackendExpr tells one backend from another. It starts with the process id and a space.
	BackendExpr = "pg_catalog.concat(pg_catalog.pg_backend_pid(), ' ', pg_catalog.inet_client_port())"
	// ProxyParameter is reported at each login through the proxy.
	ProxyParameter = "pgslots.proxy"

	trialName    = "pgslots trial login"
	trialTimeout = 5 * time.Second
	// exitTimeout is how long a backend may outlive its client.
	exitTimeout = 2 * time.Second
	// verdictLife spares a pool a trial for each connection, and lets a server that was only slow have another.
	verdictLife = time.Minute
)

var (
	// ErrPooled says that other clients may get the connection's backend.
	ErrPooled = errors.New("the connection leads through a pooler")
	// ErrUnproven says that the trial login failed.
	ErrUnproven = errors.New("cannot tell whether the connection leads through a pooler")

	// verdicts has what trial logins have shown, for each endpoint.
	verdicts sync.Map
)

// IsPlain reports whether BackendExpr shows the connection as its client sees it. pid is what the login named.
func IsPlain(backend string, pid uint32, conn net.Conn) bool {
	port := ""
	if address, isTCP := conn.LocalAddr().(*net.TCPAddr); isTCP {
		port = strconv.Itoa(address.Port)
	}
	return backend == fmt.Sprint(pid, " ", port)
}

// IsProxied reports whether the connection leads through the proxy, which takes slots on the session itself.
func IsProxied(conn *pgconn.PgConn) bool { return conn.ParameterStatus(ProxyParameter) != "" }

// CheckSession returns nil if an idle connection, which was opened with config, has its backend to itself.
func CheckSession(ctx context.Context, conn *pgconn.PgConn, config *pgconn.Config) error {
	backend, err := valueOf(ctx, conn, BackendExpr)
	if err != nil || IsPlain(backend, conn.PID(), conn.Conn()) {
		return err
	}
	isNamed := strings.HasPrefix(backend, fmt.Sprint(conn.PID(), " "))
	if isNamed && IsProxied(conn) {
		return nil // The proxy changes the port, and might make a trial wait in line.
	}
	endpoint := fmt.Sprintln(conn.Conn().RemoteAddr(), config.Host, config.User, config.Database, config.RuntimeParams["options"], isNamed)
	if verdict, known := verdicts.Load(endpoint); known {
		err, _ = verdict.(error)
		return err
	}
	// A pooler that came to stand at the same address would pass for a gateway that makes ids up, so that is tried each time.
	if err = tryLogin(ctx, conn, config); errors.Is(err, ErrPooled) || err == nil && isNamed {
		verdicts.Store(endpoint, err)
		time.AfterFunc(verdictLife, func() { verdicts.Delete(endpoint) })
	}
	return err
}

// IsShared reports whether an error of CheckSession's leaves the connection fit for all but session state.
func IsShared(err error) bool { return errors.Is(err, ErrPooled) || errors.Is(err, ErrUnproven) }

// tryLogin returns nil if a second login gets a backend that is started for it, and that ends with it.
func tryLogin(ctx context.Context, conn *pgconn.PgConn, config *pgconn.Config) error {
	brief, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	trial, err := pgconn.ConnectConfig(brief, trialConfig(config, conn.Conn().RemoteAddr()))
	if err != nil {
		return fmt.Errorf("%w: %w", ErrUnproven, err)
	}
	defer func() { _ = trial.Close(brief) }()
	// A pooler passes the name on with SET, which is not what RESET goes back to.
	pid, err := valueOf(brief, trial, "pg_catalog.pg_backend_pid() FROM pg_catalog.pg_settings "+
		"WHERE name OPERATOR(pg_catalog.=) 'application_name' AND reset_val OPERATOR(pg_catalog.=) '"+trialName+"'")
	number, noRow := strconv.Atoi(pid)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrUnproven, err)
	} else if noRow != nil {
		return ErrPooled
	}
	_ = trial.Close(brief)
	// One that has a pool for each name gets this far.
	for closed := time.Now(); time.Since(closed) < exitTimeout; interrupt.Sleep(ctx, time.Since(closed)/2) {
		if alive, err := valueOf(ctx, conn, fmt.Sprintf("pid FROM pg_catalog.pg_stat_get_activity(%d)", number)); err != nil || alive == "" {
			return err
		}
	}
	return ErrPooled
}

// trialConfig leads to the same address, whichever others the connection string lists, and calls none of the caller's hooks.
func trialConfig(config *pgconn.Config, address net.Addr) *pgconn.Config {
	trial := config.Copy()
	trial.RuntimeParams["application_name"] = trialName
	trial.AfterConnect, trial.OnNotice, trial.OnNotification = nil, nil, nil
	trial.DialFunc = func(ctx context.Context, network, target string) (net.Conn, error) {
		conn, err := config.DialFunc(ctx, network, target)
		if err == nil && fmt.Sprint(conn.RemoteAddr()) != fmt.Sprint(address) {
			return nil, errors.Join(fmt.Errorf("the first connection leads to %v", address), conn.Close())
		}
		return conn, err
	}
	return trial
}

// valueOf gives a query's one value, or "" if it has no row.
func valueOf(ctx context.Context, conn *pgconn.PgConn, expr string) (string, error) {
	results, err := conn.Exec(ctx, BeginPlain+"; SELECT "+expr+"; COMMIT").ReadAll()
	if err != nil || len(results[1].Rows) == 0 {
		return "", err
	}
	return string(results[1].Rows[0][0]), nil
}

// OwnsSession asks CheckSession once for each connection, which must be idle.
func OwnsSession(ctx context.Context, conn *pgx.Conn) (bool, error) {
	notes := notesOn(conn)
	if notes.ownsSession == nil {
		err := interrupt.Gently(ctx, conn.PgConn(), func(ctx context.Context) error {
			return CheckSession(ctx, conn.PgConn(), &conn.Config().Config)
		})
		if err != nil && (!IsShared(err) || ctx.Err() != nil) {
			Release(ctx, conn.PgConn(), false)
			return false, err
		}
		notes.ownsSession = new(err == nil)
	}
	return *notes.ownsSession, nil
}

// IsDirect reports whether neither a pooler nor the proxy is between an idle connection and its backend.
func IsDirect(ctx context.Context, conn *pgx.Conn) (bool, error) {
	if IsProxied(conn.PgConn()) {
		return false, nil
	}
	return OwnsSession(ctx, conn)
}
