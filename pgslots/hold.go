package pgslots

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
)

// Hold waits for a slot and keeps it while fn runs, for work that is not one transaction. It waits as Begin does, and
// Options.TxOptions must be unset.
//
// Given a pool, it holds the slot on a connection outside it, opened with the pool's settings and hooks, so fn has the whole pool.
// Up to 16 calls have such a connection at once, or as many as the pool's size if that is more. Calls with fn's context
// are counted apart. Given one connection, it uses that, and fn must not.
//
// If the slot is lost, because the session ends or the server is silent for six seconds, fn's context ends. Its cause and
// Hold's error then match ErrSlotLost. Others can be admitted from that moment, so fn should stop promptly. When ctx ends,
// fn's context does too, but the slot is kept until fn returns.
//
// The connection keeps no snapshot, and the server ends it only if the process is frozen for 20 seconds. Through a pooler or a proxy it keeps a
// transaction open.
func Hold[D DB](ctx context.Context, db D, opts Options, fn func(context.Context) error) error {
	if opts.TxOptions != (pgx.TxOptions{}) {
		return fmt.Errorf("%w: Options.TxOptions apply only when beginning a transaction", ErrInvalid)
	}
	depth, _ := ctx.Value(holdDepth{}).(int)
	source, done, err := holdSource(db, depth)
	if err != nil {
		return err
	}
	defer done()
	var hold *admit.Hold
	var release func()
	defer func() {
		if hold != nil {
			hold.Release(ctx)
			release()
		}
	}()
	err = attempt(ctx, &request{Options: opts, pool: source, mayWait: true}, func(ctx context.Context, r *request) (err error) {
		var conn *pgx.Conn
		if conn, release, err = idleConnection(ctx, source); err != nil {
			return err
		}
		if hold, err = admit.NewHold(ctx, conn, admit.TakeSlot(conn, r.newAttempt)); err != nil {
			release()
		}
		return err
	})
	if err != nil {
		return err
	}
	if lost := hold.Watch(ctx, func(ctx context.Context) { err = fn(context.WithValue(ctx, holdDepth{}, depth+1)) }); lost != nil && !errors.Is(err, lost) {
		return errors.Join(lost, err)
	}
	return err
}
