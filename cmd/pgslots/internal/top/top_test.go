package top

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gdamore/tcell/v2"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestMain(m *testing.M) { h.Main(m) }

func picture(t *testing.T, f frame, width, height, first int) string {
	screen := tcell.NewSimulationScreen("UTF-8")
	h.Check(t, screen.Init())
	defer screen.Fini()
	screen.SetSize(width, height)
	draw(screen, f, first)
	var text strings.Builder
	cells, _, _ := screen.GetContents()
	for i, cell := range cells {
		if text.WriteString(string(cell.Runes)); i%width == width-1 {
			text.WriteByte('\n')
		}
	}
	return text.String()
}

func TestTheViewShowsWhoIsInTheWayAtAnySize(t *testing.T) {
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("SELECT pgslots.batch_set_destination('events'), pgslots.batch_enqueue('events', 'x')")
	db.Hold(role).Exec("SELECT '\x1b[2J'")
	first, second, bypasser := db.Wait(role), db.Wait(role), db.Connect(role).Exec("BEGIN; SELECT 42")
	pool := h.Pool(t, db.DSN, 1)
	f := frame{}.next(t.Context(), pool)
	h.Check(t, f.err)

	for _, width := range []int{44, 80, 200} {
		view := picture(t, f, width, 30, 0)
		h.Contains(t, view, "█████", "1/1", `SELECT '\x1b[2J'`, fmt.Sprint("\n", bypasser.PID), "events", "0/0")
		h.Equal(t, "waiters in order", strings.Index(view, fmt.Sprint("\n", first.PID)) < strings.Index(view, fmt.Sprint("\n", second.PID)), true)
		h.Equal(t, "roles only where there is room", strings.Contains(view, "ROLE"), width >= 80)
	}
	h.Contains(t, picture(t, f, 80, 5, 0), "more")
	h.Contains(t, picture(t, f, 80, 5, 1000), fmt.Sprint("\n", second.PID))
	h.Equal(t, "the smallest screen", len(picture(t, f, 1, 1, 0)), 2)

	pool.Close()
	h.Contains(t, picture(t, f.next(t.Context(), pool), 80, 30, 0), "Stale", "1/1")
}

func TestTheViewShowsWhoBlocksAHolder(t *testing.T) {
	db := h.NewDB(t)
	db.Admin.Exec("CREATE TABLE t (); GRANT ALL ON t TO PUBLIC")
	locker, holder := h.Connect(t, db.DSN).Exec("BEGIN; LOCK t"), db.Hold(db.LimitedRole(1))
	holder.Start("TABLE t")
	h.AwaitValue(db.Admin, true, "SELECT pg_blocking_pids($1) <> '{}'", holder.PID)
	f := frame{}.next(t.Context(), h.Pool(t, db.DSN, 1))
	h.Check(t, f.err)
	h.Contains(t, strings.Join(strings.Fields(picture(t, f, 80, 20, 0)), " "),
		"BLOCKED BY", fmt.Sprint(locker.PID, " TABLE t"), fmt.Sprint("QUERY ", locker.PID), "idle after BEGIN; LOCK t")
}

func TestUnusedQueuesLeaveTheScreenToThoseInTheWay(t *testing.T) {
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("SELECT pgslots.create_queue('a' || n, 1) FROM generate_series(10, 49) n")
	db.Admin.Exec("SELECT pgslots.pause_queue('a48')")
	holder, waiter := db.Hold(role), db.Wait(role)
	f := frame{}.next(t.Context(), h.Pool(t, db.DSN, 1))
	h.Check(t, f.err)
	h.Contains(t, picture(t, f, 60, 20, 0), fmt.Sprint("\n", holder.PID), fmt.Sprint("\n", waiter.PID), "paused")
	h.Contains(t, picture(t, f, 60, 20, 1000), "a49")
}
