package pgslots

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
)

// Hold waits for a slot and keeps it while fn runs, for work that is not one transaction. It waits as Begin does, and
// Options.TxOptions must be unset. One connection holds the slot, and fn must not use that one.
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
	var hold *admit.Hold
	release := func() {}
	defer func() {
		if hold != nil {
			hold.Release(ctx)
		}
		release()
	}()
	err := attempt(ctx, &request{Options: opts, mayWait: true}, func(ctx context.Context, r *request) error {
		conn, giveBack, err := idleConnection(ctx, db)
		if err != nil {
			return err
		}
		release = giveBack
		hold, err = admit.NewHold(ctx, conn, r.newAttempt)
		return err
	})
	if err != nil {
		return err
	}
	if lost := hold.Watch(ctx, func(ctx context.Context) { err = fn(ctx) }); lost != nil && !errors.Is(err, lost) {
		return errors.Join(lost, err)
	}
	return err
}
