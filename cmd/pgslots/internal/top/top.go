// Package top is the live view of a database's queues.
package top

import (
	"context"
	"fmt"
	"time"

	"github.com/gdamore/tcell/v2"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/blocking"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
)

const readTimeout = 10 * time.Second

// frame is what was last read. With an error, the rest is from before it.
type frame struct {
	database     string
	status       pgslots.Status
	blocking     []blocking.Session
	destinations []batch.Status
	err          error
	// recountAt spaces the counts of backlogs, so that a huge one takes a tenth of a backend's time at most.
	recountAt time.Time
}

func (f frame) next(ctx context.Context, pool *pgxpool.Pool) frame {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	status, err := pgslots.ReadStatus(ctx, pool)
	if err == nil {
		f.status = status
		f.blocking, err = blocking.OfHolders(ctx, pool, status.Tickets)
	}
	if started := time.Now(); err == nil && started.After(f.recountAt) {
		f.destinations, err = batch.ReadStatus(ctx, pool)
		f.recountAt = started.Add(10 * time.Since(started))
	}
	f.err = err
	return f
}

// Run shows the view until q, Ctrl-C or the context's end. Once it has started, it outlasts a lost connection.
func Run(ctx context.Context, pool *pgxpool.Pool, interval time.Duration) error {
	current := frame{database: pool.Config().ConnConfig.Database}.next(ctx, pool)
	if current.err != nil {
		return current.err
	}
	screen, err := tcell.NewScreen()
	if err == nil {
		err = screen.Init()
	}
	if err != nil {
		return fmt.Errorf(`cannot use this terminal (check TERM, or use "pgslots status"): %w`, err)
	}
	defer screen.Fini()
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	events, frames := make(chan tcell.Event), make(chan frame)
	go screen.ChannelEvents(events, ctx.Done())
	go func(f frame) {
		for interrupt.Sleep(ctx, interval) {
			f = f.next(ctx, pool)
			select {
			case frames <- f:
			case <-ctx.Done():
			}
		}
	}(current)

	for first := 0; ; {
		first = draw(screen, current, first)
		select {
		case current = <-frames:
		case event, open := <-events:
			key, isKey := event.(*tcell.EventKey)
			if !open || isKey && (key.Key() == tcell.KeyCtrlC || key.Key() == tcell.KeyEscape || key.Rune() == 'q') {
				return nil
			}
			if _, height := screen.Size(); isKey {
				first += map[tcell.Key]int{tcell.KeyUp: -1, tcell.KeyDown: 1, tcell.KeyPgUp: 2 - height, tcell.KeyPgDn: height - 2,
					tcell.KeyHome: -first, tcell.KeyEnd: 1 << 30}[key.Key()]
			}
		}
	}
}

// draw shows the lines from first on, beneath a title, and returns the first that it could scroll to.
func draw(screen tcell.Screen, f frame, first int) int {
	width, height := screen.Size()
	lines := layOut(f, width)
	first = max(0, min(first, len(lines)-(height-1)))
	shown := lines[first:min(len(lines), first+max(height-1, 0))]
	screen.Clear()
	for y, l := range append([]line{title(f, width, len(lines)-first-len(shown))}, shown...) {
		screen.PutStrStyled(0, y, l.text, l.style)
	}
	screen.Show()
	return first
}
