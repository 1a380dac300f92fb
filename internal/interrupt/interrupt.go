// Package interrupt ends statements without losing their connection.
package interrupt

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	// answerGrace is how long the server gets to answer after the context has ended, before the connection is given up.
	answerGrace = 2 * time.Second
	// cancelInterval spaces repeated cancel requests. One that lands between two statements is lost.
	cancelInterval = 50 * time.Millisecond
)

// Gently runs work under a context that outlives ctx by up to answerGrace, because a driver closes its connection
// when a statement's context ends. Meanwhile it asks the server to stop what conn is running. With a nil conn, a
// cancelled ctx ends work at once, and a passed deadline is left to the server's own timeout.
//
// If ctx ends before work returns, the result is an error even when work succeeded.
func Gently(ctx context.Context, conn *pgconn.PgConn, work func(context.Context) error) error {
	if ctx.Done() == nil {
		return work(ctx)
	}
	lenient, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	finished, quiet := make(chan struct{}), make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(quiet)
		canceled := errors.Is(ctx.Err(), context.Canceled)
		if canceled && conn == nil {
			giveUp()
			return
		}
		defer time.AfterFunc(answerGrace, giveUp).Stop()
		for ; ; canceled = true {
			if canceled && conn != nil {
				_ = conn.CancelRequest(lenient) // The next turn, or the end of the grace, covers a failure.
			}
			select {
			case <-finished:
				return
			case <-time.After(cancelInterval):
			}
		}
	})
	err := work(lenient)
	if stop() {
		return err
	}
	close(finished)
	<-quiet // No cancel request may still be on its way when the connection is used again.
	if conn != nil && lenient.Err() != nil {
		_ = conn.Close(lenient) // One that the server has not acknowledged could yet hit its next user.
	}
	if err == nil || errors.Is(err, context.Canceled) {
		return ctx.Err()
	}
	return err
}

// CleanupContext bounds the rollback after a failed attempt, whose own context may be over.
func CleanupContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), answerGrace)
}

// Close ends a session in good order, also after its context has ended.
func Close(ctx context.Context, conn *pgconn.PgConn) {
	ctx, cancel := CleanupContext(ctx)
	defer cancel()
	_ = conn.Close(ctx)
}

// Sleep returns after d, or when the context ends. It says whether the context is still alive.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
