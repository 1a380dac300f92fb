package harness

import (
	"context"
	"errors"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Session is one connection. Its methods end the test on any error that they do not expect.
type Session struct {
	Conn *pgx.Conn
	PID  int
	// Notices are those received so far. Read them only while no statement runs.
	Notices []*pgconn.Notice

	t       T
	ctx     context.Context
	running sync.WaitGroup
}

// Connect opens a session that is closed when the test ends.
func Connect(t T, dsn string) *Session {
	t.Helper()
	ctx, stop := context.WithCancel(context.Background())
	s := &Session{t: t, ctx: ctx}
	t.Cleanup(func() {
		stop()
		s.running.Wait()
		if s.Conn != nil {
			_ = s.Conn.Close(context.Background())
			// After an interrupted call, pgx keeps the socket for up to 15 seconds.
			_ = s.Conn.PgConn().Conn().Close()
		}
	})
	config := Config(t, dsn)
	config.OnNotice = func(_ *pgconn.PgConn, n *pgconn.Notice) { s.Notices = append(s.Notices, n) }
	var err error
	s.Conn, err = pgx.ConnectConfig(ctx, config)
	Check(t, err)
	s.PID = int(s.Conn.PgConn().PID())
	return s
}

// Try runs statements and returns their error.
func (s *Session) Try(sql string, args ...any) error {
	ctx, cancel := context.WithTimeout(s.ctx, Patience)
	defer cancel()
	_, err := s.Conn.Exec(ctx, sql, args...)
	return err
}

// Exec runs statements that must succeed.
func (s *Session) Exec(sql string, args ...any) *Session {
	s.t.Helper()
	if err := s.Try(sql, args...); err != nil {
		s.t.Fatalf("%.2000s: %v", sql, err)
	}
	return s
}

// Fails runs statements that must fail with the SQLSTATE.
func (s *Session) Fails(code, sql string, args ...any) pgconn.PgError {
	s.t.Helper()
	return WantSQLState(s.t, sql, s.Try(sql, args...), code)
}

// Start runs statements in the background.
func (s *Session) Start(sql string) <-chan error {
	result := make(chan error, 1)
	s.running.Go(func() {
		_, err := s.Conn.Exec(s.ctx, sql)
		result <- err
	})
	return result
}

// Value returns a query's one value.
func Value[V any](s *Session, sql string, args ...any) (value V) {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.ctx, Patience)
	defer cancel()
	if err := s.Conn.QueryRow(ctx, sql, args...).Scan(&value); err != nil {
		s.t.Fatalf("%s: %v", sql, err)
	}
	return value
}

// Expect fails the test unless a query's one value is want.
func Expect[V comparable](s *Session, want V, sql string, args ...any) {
	s.t.Helper()
	Equal(s.t, sql, Value[V](s, sql, args...), want)
}

// AwaitValue polls a query until its one value is want.
func AwaitValue[V comparable](s *Session, want V, sql string, args ...any) {
	s.t.Helper()
	Await(s.t, sql, want, func() V {
		s.t.Helper()
		return Value[V](s, sql, args...)
	})
}

// WantSQLState fails the test unless err came from the server with that code.
func WantSQLState(t T, what string, err error, code string) pgconn.PgError {
	t.Helper()
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	if !ok || pgErr.Code != code {
		t.Fatalf("%s: got %v, want SQLSTATE %s", what, err, code)
	}
	return *pgErr
}
