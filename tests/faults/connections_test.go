package faults_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// connection is a client's, to the server or the proxy at that port. Its PID is 0 if it could not be opened.
type connection struct {
	Port, PID int
	Opened    time.Time
}

// trail is the connections that one call has used. It travels in the call's context.
type trail struct {
	mu   sync.Mutex
	used map[connection]bool
}

type trailKey struct{}

// tracer adds to a call's trail. A turn's connection comes from another call and not from the pool, so it looks at queries too.
type tracer struct{ opened sync.Map }

func traceConnections(config *pgxpool.Config) {
	t := new(tracer)
	config.ConnConfig.Tracer = t
	config.AfterConnect = func(_ context.Context, conn *pgx.Conn) error {
		t.opened.Store(conn, connection{int(conn.Config().Port), int(conn.PgConn().PID()), time.Now()})
		return nil
	}
	config.BeforeClose = func(conn *pgx.Conn) { t.opened.Delete(conn) }
	config.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) {
		t.TraceQueryStart(ctx, conn, pgx.TraceQueryStartData{})
		return true, nil
	}
}

func (t *tracer) TraceQueryStart(ctx context.Context, conn *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	call, traced := ctx.Value(trailKey{}).(*trail)
	if c, known := t.opened.Load(conn); traced && known {
		call.mu.Lock()
		defer call.mu.Unlock()
		call.used[c.(connection)] = true
	}
	return ctx
}

func (*tracer) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

// attempt makes a call on a traced pool, and describes its failure if it has one.
func attempt(ctx context.Context, call func(context.Context) error) *failure {
	began, its := time.Now(), &trail{used: map[connection]bool{}}
	err := call(context.WithValue(ctx, trailKey{}, its))
	if err == nil {
		return nil
	}
	its.mu.Lock()
	defer its.mu.Unlock()
	f := &failure{span{began, time.Now()}, classify(err), err.Error(), slices.Collect(maps.Keys(its.used))}
	if refused, is := errors.AsType[*pgconn.ConnectError](err); is {
		f.Connections = []connection{{Port: int(refused.Config.Port), Opened: began}}
	}
	return f
}
