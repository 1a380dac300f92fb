// Package pgtest provides a throwaway PostgreSQL server, and scratch databases with pgslots installed, for tests
// and demos.
//
//	server, err := pgtest.Start(ctx)
//	defer server.Close()
//	db, err := server.CreateDatabase(ctx)
//	defer db.Drop(ctx)
//	reports, err := db.CreateRole(ctx, "reports")
//	conn, err := pgx.Connect(ctx, reports.DSN)
package pgtest

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/localpg"
)

// Server is a PostgreSQL server on which scratch databases and roles may be created.
type Server struct {
	// DSN connects as a role that may create databases and roles.
	DSN      string
	stop     func() error
	template *template
	// spare keeps connections to a server of our own, since opening them costs more than creating a database.
	spare chan *pgx.Conn
}

// Start returns the first of these that is available: the server in PGSLOTS_TEST_DSN; a new one from the binaries
// in PGSLOTS_PG_BIN, on PATH or in the usual folders; a new one in Docker. It never reads DATABASE_URL, so that a
// test cannot land on a real database. The context governs the start only.
func Start(ctx context.Context) (*Server, error) {
	if dsn := os.Getenv("PGSLOTS_TEST_DSN"); dsn != "" {
		server := &Server{DSN: dsn}
		if err := server.exec(ctx, "SELECT"); err != nil {
			return nil, fmt.Errorf("PGSLOTS_TEST_DSN: %w", err)
		}
		return server, nil
	}
	binaries, err := localpg.FindBinaries()
	if errors.Is(err, localpg.ErrNoBinaries) {
		server, dockerErr := startContainer(ctx)
		if dockerErr != nil {
			return nil, fmt.Errorf("%w (Docker is not available either: %w)", err, dockerErr)
		}
		return server, nil
	}
	if err != nil {
		return nil, err
	}
	cluster, err := localpg.Launch(ctx, binaries)
	if err != nil {
		return nil, err
	}
	return &Server{DSN: cluster.DSN(), stop: cluster.Close, template: new(template), spare: make(chan *pgx.Conn, 4)}, nil
}

// Close removes a server that Start created, and leaves any other running. One from installed binaries also goes
// when the process ends without this call.
func (s *Server) Close() error {
	if s.stop == nil {
		return nil
	}
	for len(s.spare) > 0 {
		_ = (<-s.spare).Close(context.Background())
	}
	return s.stop()
}

// exec runs each statement in a transaction of its own.
func (s *Server) exec(ctx context.Context, statements ...string) error {
	conn, err := s.connect(ctx)
	if err != nil {
		return err
	}
	defer func() {
		select {
		case s.spare <- conn:
		default:
			_ = conn.Close(ctx)
		}
	}()
	for _, statement := range statements {
		if _, err := conn.Exec(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}

func (s *Server) connect(ctx context.Context) (*pgx.Conn, error) {
	select {
	case conn := <-s.spare:
		// A test may have ended its session.
		if conn.Ping(ctx) == nil {
			return conn, nil
		}
		_ = conn.Close(ctx)
	default:
	}
	return pgx.Connect(ctx, s.DSN)
}
