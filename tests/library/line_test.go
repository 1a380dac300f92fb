package pgslots_test

import (
	"context"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
)

func TestAThousandGoroutinesLeaveThePoolUsable(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		f.SetLimit(f.role, 4)
		f.Admin.Exec("SELECT pgslots.create_queue('other', -1), pgslots.grant_queue('other', 'public')")
		c := f.connect(10)
		opts := pgslots.Options{Line: &pgslots.Line{}}
		proceed := make(chan struct{})
		var workers sync.WaitGroup
		for range 1000 {
			workers.Go(func() {
				tx, err := c.begin(t.Context(), opts)
				if err == nil {
					<-proceed
					err = tx.commit()
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
		f.AwaitCounts(4, 1)
		for range 5 {
			admitted(t, start(t.Context(), c.begin, pgslots.Options{Queue: "other"}))
		}
		close(proceed)
		workers.Wait()
		f.AwaitNoLocks()
	})
}

// parkedInLine counts the goroutines behind the front of any Line, so the tests that use it run alone.
func parkedInLine() (parked int) {
	stacks := make([]byte, 8<<20)
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		if strings.Contains(stack, "[select") && strings.Contains(stack, "(*Line).enter") {
			parked++
		}
	}
	return parked
}

func TestALineKeepsItsOrderAndTakesTurnsWithOtherProcesses(t *testing.T) {
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	c := pgxClient(t, h.Route(t, role.DSN), 2)
	opts := pgslots.Options{Line: pgslots.NewLineWith(pgslots.LineConfig{})}
	holder := db.Hold(role)
	front := start(t.Context(), c.begin, opts)
	db.AwaitCounts(1, 1)

	quitter, quit := context.WithCancel(t.Context())
	var behind []<-chan outcome
	for i, ctx := range []context.Context{t.Context(), quitter, t.Context(), t.Context()} {
		behind = append(behind, start(ctx, c.begin, opts))
		h.Await(t, "goroutines parked", i+1, parkedInLine)
	}
	outsider := db.Wait(role)
	quit()
	h.ErrorIs(t, h.Receive(t, "the cancel", behind[1]).err, context.Canceled)
	_, err := c.tryBegin(t.Context(), opts)
	h.ErrorIs(t, err, pgslots.ErrBusy)
	_, err = c.begin(t.Context(), pgslots.Options{Line: opts.Line, Timeout: time.Millisecond})
	h.ErrorIs(t, err, pgslots.ErrTimeout)

	holder.Exec("COMMIT")
	h.Check(t, admitted(t, front).commit())
	outsider.Admitted().Exec("COMMIT")
	for _, i := range []int{0, 2, 3} {
		h.Check(t, admitted(t, behind[i]).commit())
	}
}

func TestBusyKeysLeaveRoomInALineForAQuietOne(t *testing.T) {
	db := h.NewDB(t)
	role := db.LimitedRole(4)
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_from": "pgslots.key"}')`, role.Name)
	c := pgxClient(t, h.Route(t, role.DSN), 6)
	line := pgslots.NewLineWith(pgslots.LineConfig{FrontKeys: 1, MaxWaiting: 3})
	begin := func(key string) <-chan outcome {
		return start(t.Context(), c.begin, pgslots.Options{Line: line, Key: key})
	}
	first := admitted(t, begin("noisy"))
	for range 2 {
		admitted(t, begin("noisy"))
	}
	var noisy []<-chan outcome
	for i := range 3 {
		noisy = append(noisy, begin("noisy"))
		h.Await(t, "the Line's length", i+1, line.Len)
	}
	h.ErrorIs(t, h.Receive(t, "one too many", begin("noisy")).err, pgslots.ErrQueueFull)

	h.Check(t, admitted(t, begin("quiet")).commit())
	h.ErrorIs(t, h.Receive(t, "the last of the longest key", noisy[2]).err, pgslots.ErrQueueFull)
	h.Check(t, first.commit())
	h.Check(t, admitted(t, noisy[0]).commit())
	h.Check(t, admitted(t, noisy[1]).commit())
	h.Equal(t, "the Line's length", line.Len(), 0)
}
