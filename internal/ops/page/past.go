package page

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/history"
	"github.com/pgslots/pgslots/internal/ops/monitor"
)

const (
	plottedQueues = 4
	listedWaits   = 50
	listedHolds   = 8
	readTimeout   = 8 * time.Second
)

// past is how the queues did, and who waited at the chosen time.
type past struct {
	Err     string
	Records []record
	// Moment is nil until a time is chosen.
	Moment *moment
}

// record is one queue's plots.
type record struct {
	Queue string
	Plots []plot
	// Worst is the step with the longest wait, or nil if nobody waited.
	Worst *point
	// Points is JSON for the script, which finds the step under the pointer.
	Points string
}

type point struct {
	// X is the middle of the step, as a share of the plot's width.
	X      float64 `json:"x"`
	Peak   int64   `json:"peak"`
	WaitMs int64   `json:"waitMs"`
	Time   string  `json:"time"`
	Text   string  `json:"text"`
}

type moment struct {
	Err     string
	Period  history.Period
	Total   int
	Waits   []history.Wait
	Holders []history.Holder
}

func (s *Site) readPast(ctx context.Context, req request, state monitor.State) past {
	if state.ReadErr != nil {
		return past{Err: "The history is in the database, and is back when the database is."}
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	p := past{Moment: req.moment()}
	shown := newWindow(req)
	if err := s.Monitor.Reading.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		peaks, err := history.Peaks(ctx, conn, shown.from, req.Span.step, req.Queue, plottedQueues)
		for len(peaks) > 0 {
			end := slices.IndexFunc(peaks, func(p history.Peak) bool { return p.Queue != peaks[0].Queue })
			if end < 0 {
				end = len(peaks)
			}
			p.Records, peaks = append(p.Records, newRecord(shown, peaks[:end], p.Moment)), peaks[end:]
		}
		if m := p.Moment; err == nil && m != nil && m.Err == "" {
			m.Total, err = history.Waits(ctx, conn.Conn(), history.Selection{Period: m.Period, Queue: req.Queue, Longest: listedWaits}, func(w history.Wait) error {
				m.Waits = append(m.Waits, w)
				return nil
			})
			m.Holders = first(history.HoldersOf(m.Waits, m.Period), listedHolds)
		}
		return err
	}); err != nil {
		return past{Err: fmt.Sprintf("The history cannot be read: %v", err)}
	}
	return p
}

func (r request) moment() *moment {
	if start, err := strconv.ParseInt(r.Peak, 10, 40); err == nil && start > 0 {
		from := time.Unix(start, 0).In(r.now.Location())
		return &moment{Period: history.Period{From: from, To: from.Add(r.Span.step - time.Millisecond)}}
	}
	if r.At == "" {
		return nil
	}
	period, err := history.ParseMoment(r.At, r.now)
	if err != nil {
		return &moment{Err: err.Error()}
	}
	return &moment{Period: history.Period{From: period.From.In(r.now.Location()), To: period.To.In(r.now.Location())}}
}

func newRecord(w window, peaks []history.Peak, chosen *moment) record {
	r := record{Queue: peaks[0].Queue}
	var points []point
	for _, p := range peaks {
		pt := point{X: w.share(p.Start.Add(w.step / 2)), Peak: p.Start.Unix(), WaitMs: p.LongestWait.Milliseconds(), Time: p.Start.In(w.from.Location()).Format(w.pointLayout)}
		pt.Text = fmt.Sprintf("%d active, limit %s, %d waiting", p.Active, display.Count(p.Limit), p.Waiting)
		if p.Waiting > 0 {
			pt.Text += ", longest wait " + display.Milliseconds(pt.WaitMs)
		}
		if points = append(points, pt); p.Waiting > 0 && (r.Worst == nil || pt.WaitMs > r.Worst.WaitMs) {
			r.Worst = &pt
		}
	}
	encoded, _ := json.Marshal(points)
	r.Points = string(encoded)

	active := w.plot("active", "Active, and the limit", peaks, counts, func(p history.Peak) int64 { return int64(p.Active) }, func(p history.Peak) int64 { return int64(p.Limit) })
	waiting := w.plot("waiting", "Waiters", peaks, counts, func(p history.Peak) int64 { return int64(p.Waiting) }, nil)
	longest := w.plot("longest", "Longest wait", peaks, durations, func(p history.Peak) int64 { return p.LongestWait.Milliseconds() }, nil)
	r.Plots = []plot{active, waiting, longest}
	if chosen != nil && chosen.Err == "" && chosen.Period.To.After(w.from) {
		for i := range r.Plots {
			r.Plots[i].Chosen = percent(w.share(chosen.Period.From.Add(chosen.Period.To.Sub(chosen.Period.From) / 2)))
		}
	}
	return r
}
