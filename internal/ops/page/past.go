package page

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/history"
	"github.com/pgslots/pgslots/internal/ops/monitor"
)

const (
	plottedQueues = 4
	listedWaits   = 50
	listedHolds   = 8
	// There are so many totals for each figure, and events of each kind.
	listedTotals = 8
	listedEvents = 8
	readTimeout  = 8 * time.Second
)

// past is how the queues did, and who was at fault: at the chosen time, or else in all of the plots' time.
type past struct {
	Err     string
	Records []record
	// Unplotted are the other queues that were in use.
	Unplotted []string
	// The waits are only those of a chosen time. The counts include what is not listed.
	Waits                              []history.Wait
	Holders                            []history.Holder
	Events                             []history.Event
	WaitCount, HolderCount, EventCount int
	Tables                             []table
	// Overhang says which time the tables cover, if it is not the one that was asked for.
	Overhang string
}

type table struct {
	By     history.By
	Totals []history.Total
}

func (p past) Explanations() []string { return history.Explanations(p.Waits) }

func (past) HowTotalsAreMade() string { return history.HowTotalsAreMade }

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
	WaitMs int64   `json:"-"`
	Time   string  `json:"time"`
	Text   string  `json:"text"`
	// Notable says that someone waited, or that there was an event.
	Notable bool `json:"notable"`
}

func (s *Site) readPast(ctx context.Context, req request, state monitor.State) (p past) {
	if state.ReadErr != nil {
		return past{Err: "The history is in the database, and shows once that can be read."}
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	if err := s.Monitor.Reading.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		if err := p.readPlots(ctx, conn.Conn(), req); err != nil {
			return err
		}
		return p.readLists(ctx, conn.Conn(), req)
	}); err != nil {
		return past{Err: fmt.Sprintf("The history cannot be read: %v", err)}
	}
	return p
}

func (p *past) readPlots(ctx context.Context, conn *pgx.Conn, req request) error {
	shown := newWindow(req)
	peaks, err := history.Peaks(ctx, conn, shown.from, shown.step, req.Queue, plottedQueues)
	if err != nil || len(peaks) == 0 {
		return err
	}
	var queues []string
	byQueue := map[string][]history.Peak{}
	for _, peak := range peaks {
		if byQueue[peak.Queue] = append(byQueue[peak.Queue], peak); len(byQueue[peak.Queue]) == 1 {
			queues = append(queues, peak.Queue)
		}
	}
	marks, err := history.Marks(ctx, conn, history.Period{From: shown.from, To: req.now}, shown.step, queues)
	for _, queue := range queues {
		p.Records = append(p.Records, newRecord(shown, byQueue[queue], marks, req.Chosen))
	}
	if err == nil && len(queues) == plottedQueues {
		p.Unplotted, err = history.Busy(ctx, conn, shown.from, shown.step)
		p.Unplotted = slices.DeleteFunc(p.Unplotted, func(queue string) bool { return byQueue[queue] != nil })
	}
	return err
}

func (p *past) readLists(ctx context.Context, conn *pgx.Conn, req request) (err error) {
	period := *cmp.Or(req.Chosen, &history.Period{From: req.now.Add(-req.Span.length), To: req.now})
	most := func(count int) history.Selection {
		return history.Selection{Period: period, Queue: req.Queue, Most: count}
	}
	if req.Chosen != nil {
		if p.WaitCount, err = history.Waits(ctx, conn, most(listedWaits), history.Into(&p.Waits)); err != nil {
			return err
		}
		holders := history.HoldersOf(p.Waits, period)
		p.Holders, p.HolderCount = first(holders, listedHolds), len(holders)
	}
	for _, by := range history.Groupings {
		var totals []history.Total
		if _, err := history.Totals(ctx, conn, most(listedTotals), by, history.Into(&totals)); err != nil {
			return err
		}
		// Where no queue has keys, that table would only repeat the sums.
		if slices.ContainsFunc(totals, func(t history.Total) bool { return by != history.ByKey || t.Name != nil && *t.Name != "" }) {
			p.Tables, p.Overhang = append(p.Tables, table{by, totals}), period.Overhang(totals)
		}
	}
	p.EventCount, err = history.Events(ctx, conn, most(listedEvents), history.Into(&p.Events))
	return err
}

func newRecord(w window, peaks []history.Peak, marks []history.Mark, chosen *history.Period) record {
	r := record{Queue: peaks[0].Queue}
	points := map[int64]*point{}
	pointAt := func(start time.Time) *point {
		if points[start.Unix()] == nil {
			points[start.Unix()] = &point{X: w.share(start.Add(w.step / 2)), Peak: start.Unix(), Time: start.In(w.from.Location()).Format(w.pointLayout), Text: "idle"}
		}
		return points[start.Unix()]
	}
	for _, p := range peaks {
		pt := pointAt(p.Start)
		pt.WaitMs, pt.Text = p.LongestWait.Milliseconds(), fmt.Sprintf("%d active, limit %s, %d waiting", p.Active, display.Count(p.Limit), p.Waiting)
		if pt.Notable = p.Waiting > 0; pt.Notable {
			pt.Text += ", longest wait " + display.Milliseconds(pt.WaitMs)
		}
		if p.Waiting > 0 && (r.Worst == nil || pt.WaitMs > r.Worst.WaitMs) {
			r.Worst = pt
		}
	}
	var events strings.Builder
	for _, mark := range marks {
		if mark.Queue != "" && mark.Queue != r.Queue {
			continue
		}
		pt := pointAt(mark.Start)
		if pt.Notable, pt.Text = true, pt.Text+"; "+display.Text(display.Excerpt(mark.Message, 70)); mark.Count > 1 {
			pt.Text += fmt.Sprintf(", and %d more", mark.Count-1)
		}
		fmt.Fprintf(&events, "M%d.5 0h0", mark.Start.Sub(w.from)/w.step)
	}
	encoded, _ := json.Marshal(slices.SortedFunc(maps.Values(points), func(a, b *point) int { return cmp.Compare(a.Peak, b.Peak) }))
	r.Points = string(encoded)

	active := w.plot("active", "Active, and the limit", peaks, counts, func(p history.Peak) int64 { return int64(p.Active) }, func(p history.Peak) int64 { return int64(p.Limit) })
	waiting := w.plot("waiting", "Waiters", peaks, counts, func(p history.Peak) int64 { return int64(p.Waiting) }, nil)
	longest := w.plot("longest", "Longest wait", peaks, durations, func(p history.Peak) int64 { return p.LongestWait.Milliseconds() }, nil)
	r.Plots = []plot{active, waiting, longest}
	for i := range r.Plots {
		if r.Plots[i].Events = events.String(); chosen != nil && chosen.To.After(w.from) {
			r.Plots[i].Chosen = percent(w.share(chosen.From.Add(chosen.To.Sub(chosen.From) / 2)))
		}
	}
	return r
}
