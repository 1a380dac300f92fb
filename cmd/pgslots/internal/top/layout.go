package top

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gdamore/tcell/v2"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/blocking"
	"github.com/pgslots/pgslots/pgslots"
)

var (
	normal  = tcell.StyleDefault
	heading = normal.Bold(true)
	caution = normal.Foreground(tcell.ColorOlive)
	alarm   = normal.Foreground(tcell.ColorMaroon)
)

type line struct {
	text  string
	style tcell.Style
}

func title(f frame, width, below int) line {
	text := fmt.Sprintf("%s  %s  q quits", f.status.Time.Format(time.TimeOnly), display.Text(display.Excerpt(f.database, max(width/5, 2))))
	if below > 0 {
		text += fmt.Sprintf("  ↓ %d more", below)
	}
	return line{fmt.Sprintf("%-*s", width, text), normal.Reverse(true)}
}

// column is shown on screens of at least its width.
type column struct {
	name     string
	minWidth int
}

// section is a table whose last column runs to the screen's edge.
type section struct {
	columns []column
	width   int
	table   *display.Table
	styles  []tcell.Style
}

func newSection(width int, columns ...column) *section {
	s := &section{columns: columns, width: width, styles: []tcell.Style{heading}}
	var names []string
	for _, c := range columns {
		names = append(names, c.name)
	}
	s.table = display.NewTable(s.fitting(names)...)
	return s
}

func (s *section) fitting(cells []string) (kept []string) {
	for i, c := range s.columns {
		length := max(s.width/5, 10)
		if i == len(s.columns)-1 {
			length = max(s.width, 2)
		}
		if s.width >= c.minWidth {
			kept = append(kept, display.Excerpt(cells[i], length))
		}
	}
	return kept
}

func (s *section) add(style tcell.Style, cells ...string) {
	s.table.Add(s.fitting(cells)...)
	s.styles = append(s.styles, style)
}

func (s *section) lines() (lines []line) {
	if len(s.styles) == 1 {
		return nil
	}
	s.table.HideIfEmpty("KEY")
	s.table.HideIfEmpty("PARENT")
	s.table.HideIfEmpty("BLOCKED BY")
	for text := range strings.Lines(s.table.String()) {
		lines = append(lines, line{strings.TrimSuffix(text, "\n"), s.styles[len(lines)]})
	}
	return append(lines, line{})
}

func styleIf(condition bool, style tcell.Style) tcell.Style {
	if condition {
		return style
	}
	return normal
}

// layOut puts what is in the way first, and the waiters and unused queues, which can be many, last.
func layOut(f frame, width int) (lines []line) {
	if f.err != nil {
		lines = append(lines, line{"Stale, trying again: " + display.Text(display.Excerpt(f.err.Error(), 500)), alarm})
	}
	if !f.status.Enabled {
		lines = append(lines, line{`Queuing is off; "pgslots enable" turns it on.`, alarm})
	}
	if len(f.status.Queues) == 0 {
		lines = append(lines, line{text: `No queues yet. Add one with "pgslots limit ROLE N".`}, line{})
	}
	if slices.ContainsFunc(f.status.Tickets, func(t pgslots.Ticket) bool { return t.Since.IsZero() }) {
		lines = append(lines, line{"Ages, queries and bypassers need pg_read_all_stats.", caution})
	}
	holders, waiters := tickets(f.status, f.blocking, width)
	first, rest := splitQueues(f.status.Queues)
	return slices.Concat(lines, queues(first, width), blockers(f, width), holders, bypassers(f.status, width), backlogs(f, width), waiters, queues(rest, width))
}

// splitQueues puts the busiest first, and sets aside the unused ones that would push the holders off the screen.
func splitQueues(all []pgslots.Queue) (first, rest []pgslots.Queue) {
	const alwaysShown = 5
	rank := func(q pgslots.Queue) int {
		switch {
		case q.Waiting > 0:
			return 2
		case q.Active > 0 || q.Paused:
			return 1
		}
		return 0
	}
	all = slices.SortedStableFunc(slices.Values(all), func(a, b pgslots.Queue) int { return rank(b) - rank(a) })
	cut := min(alwaysShown, len(all))
	for cut < len(all) && rank(all[cut]) > 0 {
		cut++
	}
	return all[:cut], all[cut:]
}

func bar(value, full, length int) string {
	filled := 0
	if full > 0 {
		filled = min((value*length+full-1)/full, length)
	}
	return strings.Repeat("█", filled) + strings.Repeat("░", length-filled)
}

func queues(shown []pgslots.Queue, width int) []line {
	s := newSection(width, column{"QUEUE", 0}, column{"SLOTS", 0}, column{"ACTIVE", 0}, column{"WAITING", 0}, column{"MAX WAITING", 90},
		column{"TIMEOUT", 90}, column{"PARENT", 70}, column{"MODE", 0})
	for _, q := range shown {
		limit, mode := q.ActiveLimit, display.Mode(q)
		if q.GovernorPID != 0 && mode == "" {
			limit, mode = q.EffectiveLimit, "governed, up to "+display.Count(q.ActiveLimit)
		}
		s.add(styleIf(q.Waiting > 0 || q.Paused, caution), q.Name, bar(q.Active, limit, min(max(width/7, 5), 20)),
			fmt.Sprintf("%d/%s", q.Active, display.Count(limit)), display.Waiting(q), display.Count(q.MaxWaiting),
			display.Timeout(q.QueueTimeout), q.Parent, mode)
	}
	return s.lines()
}

func tickets(status pgslots.Status, blocked []blocking.Session, width int) (holders, waiters []line) {
	blockedBy := map[int][]int{}
	for _, s := range blocked {
		blockedBy[s.PID] = s.BlockedBy
	}
	holding := newSection(width, column{"HOLDER", 0}, column{"QUEUE", 50}, column{"KEY", 50}, column{"ROLE", 100}, column{"APPLICATION", 130}, column{"WEIGHT", 100},
		column{"AGE", 0}, column{"IDLE", 0}, column{"BLOCKED BY", 0}, column{"QUERY", 0})
	waiting := newSection(width, column{"WAITER", 0}, column{"QUEUE", 0}, column{"KEY", 50}, column{"PLACE", 0}, column{"ROLE", 80}, column{"WEIGHT", 100},
		column{"AGE", 0}, column{"APPLICATION", 60})
	for _, t := range status.Tickets {
		pid, weight, age := strconv.Itoa(t.PID), strconv.Itoa(t.Weight), display.Age(t.Since, status.Time)
		if t.PID == 0 {
			pid = "prepared"
		}
		if t.State == pgslots.TicketWaiting {
			waiting.add(normal, pid, t.Queue, t.Key, strconv.Itoa(t.Position), t.Role, weight, age, t.ApplicationName)
			continue
		}
		by := blockedBy[t.PID]
		for _, lane := range t.Lanes {
			by = slices.Concat(by, blockedBy[lane])
		}
		holding.add(styleIf(len(by) > 0 || !t.IdleSince.IsZero() && status.Time.Sub(t.IdleSince) > time.Second, caution),
			pid, t.Queue, t.Key, t.Role, t.ApplicationName, weight, age, display.Age(t.IdleSince, status.Time), blocking.Names(by), t.Query)
	}
	return holding.lines(), waiting.lines()
}

// blockers are those in a holder's way that are no holders themselves.
func blockers(f frame, width int) []line {
	s := newSection(width, column{"BLOCKER", 0}, column{"ROLE", 80}, column{"APPLICATION", 100}, column{"AGE", 0}, column{"BLOCKED BY", 0}, column{"QUERY", 0})
	for _, b := range f.blocking {
		if b.Queue == "" {
			s.add(alarm, b.Name(), b.Role, b.Application, display.Age(b.Since, f.status.Time), blocking.Names(b.BlockedBy), b.Activity())
		}
	}
	return s.lines()
}

func bypassers(status pgslots.Status, width int) []line {
	s := newSection(width, column{"BYPASSER", 0}, column{"QUEUE", 50}, column{"ROLE", 100}, column{"APPLICATION", 80}, column{"AGE", 0}, column{"QUERY", 0})
	for _, b := range status.Bypassers {
		s.add(alarm, strconv.Itoa(b.PID), b.Queue, b.Role, b.ApplicationName, display.Age(b.Since, status.Time), b.Query)
	}
	return s.lines()
}

func backlogs(f frame, width int) []line {
	s := newSection(width, column{"BATCHES", 0}, column{"BACKLOG", 0}, column{"BYTES", 80}, column{"OLDEST", 0}, column{"DEAD", 50},
		column{"MEAN BATCH", 80}, column{"CONSUMERS", 0})
	for _, d := range f.destinations {
		s.add(styleIf(d.Backlog > 0 && d.ConsumersAlive == 0, alarm), d.Destination, fmt.Sprint(d.Backlog), display.Bytes(d.BacklogBytes),
			d.OldestAge.Round(time.Second).String(), fmt.Sprint(d.DeadLetters), fmt.Sprintf("%.0f/%d", d.RecentMeanCount, d.MaxCount),
			fmt.Sprintf("%d/%d alive", d.ConsumersAlive, d.ConsumersRegistered))
	}
	return s.lines()
}
