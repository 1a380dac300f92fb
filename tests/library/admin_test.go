package pgslots_test

import (
	"fmt"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
)

func TestAdministrationAndStatus(t *testing.T) {
	t.Parallel()
	db, ctx := h.NewDB(t), t.Context()
	role := db.Role("reports")
	db.Admin.Exec("ALTER DATABASE " + db.Name + " SET IntervalStyle = iso_8601; ALTER DATABASE " + db.Name + " SET DateStyle = German")
	pool := h.Pool(t, h.Route(t, db.DSN), 1)
	status := func() pgslots.Status {
		status, err := pgslots.ReadStatus(ctx, pool)
		h.Check(t, err)
		return status
	}

	h.Check(t, pgslots.CreateQueue(ctx, pool, "exports", pgslots.Settings{ActiveLimit: new(1), QueueTimeout: new(24 * 24 * time.Hour)}))
	h.Check(t, pgslots.AlterQueue(ctx, pool, "exports", pgslots.Settings{MaxWaiting: new(3), IdleTimeout: new(time.Nanosecond)}))
	h.Check(t, pgslots.GrantQueue(ctx, pool, "exports", "public"))
	h.Check(t, pgslots.BindRole(ctx, pool, "exports", role.Name))
	h.Equal(t, "queues", fmt.Sprint(status().Queues), "[{exports 1 0 0 576h0m0s 3 1ms ["+role.Name+"] [public]  false 0 false false  -1 -1  1 0 0s false 0}]")
	h.Check(t, pgslots.RevokeQueue(ctx, pool, "exports", "public"))
	h.Check(t, pgslots.UnbindRole(ctx, pool, role.Name))
	h.Equal(t, "queues", fmt.Sprint(status().Queues), "[{exports 1 0 0 576h0m0s 3 1ms [] []  false 0 false false  -1 -1  1 0 0s false 0}]")

	h.ErrorIs(t, pgslots.CreateQueue(ctx, pool, "exports", pgslots.Settings{ActiveLimit: new(1)}), pgslots.ErrExists)
	h.ErrorIs(t, pgslots.AlterQueue(ctx, pool, "exports", pgslots.Settings{QueueTimeout: new(-time.Nanosecond)}), pgslots.ErrInvalid)
	h.ErrorIs(t, pgslots.AlterQueue(ctx, pool, "exports", pgslots.Settings{ActiveLimit: new(1 << 30 * 2)}), pgslots.ErrInvalid)
	h.Check(t, pgslots.DropQueue(ctx, pool, "exports"))
	h.ErrorIs(t, pgslots.DropQueue(ctx, pool, "exports"), pgslots.ErrNotFound)
	h.ErrorIs(t, pgslots.SetEnabled(ctx, db.Connect(role).Conn, false), pgslots.ErrPermission)

	h.Check(t, pgslots.SetRoleLimit(ctx, pool, role.Name, pgslots.Settings{ActiveLimit: new(1)}))
	before := h.Value[time.Time](db.Admin, "SELECT clock_timestamp() - interval '1 ms'")
	holder, waiter := db.Hold(role), db.Wait(role)
	tickets := status().Tickets
	h.Equal(t, "tickets", len(tickets), 2)
	for i, want := range []pgslots.Ticket{
		{PID: holder.PID, State: pgslots.TicketActive, IdleSince: tickets[0].IdleSince},
		{PID: waiter.PID, State: pgslots.TicketWaiting, Position: 1},
	} {
		want.Queue, want.Role, want.Weight, want.Query, want.Since = role.Name, role.Name, 1, h.Acquire, tickets[i].Since
		h.Equal(t, "ticket", fmt.Sprintf("%+v", tickets[i]), fmt.Sprintf("%+v", want))
	}
	h.Equal(t, "times are set", tickets[1].Since.After(before) && tickets[0].IdleSince.After(before), true)

	h.Check(t, pgslots.SetEnabled(ctx, pool, false))
	waiter.Admitted()
	h.Equal(t, "enabled", status().Enabled, false)
}
