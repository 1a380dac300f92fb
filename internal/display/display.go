// Package display formats values for a terminal. Text from the database never reaches it as control characters.
package display

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/rivo/uniseg"

	"github.com/pgslots/pgslots/pgslots"
)

// Text spells out whatever a terminal would act on rather than show.
func Text(text string) string {
	var safe strings.Builder
	for _, c := range text {
		if unicode.IsGraphic(c) {
			safe.WriteRune(c)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRuneToASCII(c), "'"))
		}
	}
	return safe.String()
}

// Lines is Text that keeps line breaks.
func Lines(text string) string {
	lines := strings.Split(strings.ReplaceAll(text, "\t", "  "), "\n")
	for i, line := range lines {
		lines[i] = Text(line)
	}
	return strings.Join(lines, "\n")
}

// Excerpt puts text on one line of at most length characters.
func Excerpt(text string, length int) string {
	line := []rune(strings.Join(strings.Fields(text), " "))
	if len(line) > length {
		return string(line[:length-1]) + "…"
	}
	return string(line)
}

// Count shows a limit or a bound.
func Count(count int) string {
	if count < 0 {
		return "none"
	}
	return strconv.Itoa(count)
}

// Mode says why a queue does not enforce its limit, or nothing if it does.
func Mode(q pgslots.Queue) string {
	switch {
	case q.Rejecting:
		return "paused, rejecting"
	case q.Paused:
		return "paused"
	case q.Observe:
		return "observed"
	}
	return ""
}

// Waiting shows a queue's waiters, or how many it would have.
func Waiting(q pgslots.Queue) string {
	if q.Observe && !q.Paused {
		return strconv.Itoa(q.WouldWait) + " would"
	}
	return strconv.Itoa(q.Waiting)
}

// Bytes shows a size.
func Bytes(size int64) string { return humanize.IBytes(uint64(max(size, 0))) }

// Rate writes a number for each second as quantity.Rate reads it, in the first unit that makes it whole.
func Rate(perSecond float64) string {
	if perSecond < 0 {
		return "none"
	}
	for _, unit := range []struct {
		name    string
		seconds float64
	}{{"s", 1}, {"min", 60}, {"h", 3600}} {
		if whole := math.Round(perSecond * unit.seconds); whole/unit.seconds == perSecond {
			return fmt.Sprintf("%.0f/%s", whole, unit.name)
		}
	}
	return strconv.FormatFloat(perSecond, 'f', -1, 64) + "/s"
}

// Timeout shows a duration in a form that the flags take.
func Timeout(d time.Duration) string {
	if d == 0 {
		return "none"
	}
	text := d.String()
	if d%time.Minute == 0 {
		text = strings.TrimSuffix(text, "0s")
	}
	if d%time.Hour == 0 {
		text = strings.TrimSuffix(text, "0m")
	}
	return text
}

// Age shows how long ago a moment was, or nothing for the zero time.
func Age(moment, now time.Time) string {
	if moment.IsZero() {
		return ""
	}
	age := max(now.Sub(moment), 0)
	if age < time.Second {
		return age.Round(time.Millisecond).String()
	}
	return age.Round(time.Second).String()
}

// Milliseconds shows a length of time to about three figures.
func Milliseconds(count int64) string {
	d := time.Duration(max(count, 0)) * time.Millisecond
	switch {
	case d < time.Second:
		return d.String()
	case d < time.Minute:
		d = d.Round(100 * time.Millisecond)
	case d < time.Hour:
		d = d.Round(time.Second)
	default:
		d = d.Round(time.Minute)
	}
	return Timeout(d)
}

// Table lines up cells by their width on screen.
type Table struct {
	rows   [][]string
	widths []int
}

// NewTable starts a table with its heading.
func NewTable(heading ...string) *Table {
	return &Table{rows: [][]string{heading}, widths: make([]int, len(heading))}
}

// Add appends a row, in which an empty cell shows as a dash.
func (t *Table) Add(cells ...string) {
	row := make([]string, len(cells))
	for i, cell := range cells {
		row[i] = cmp.Or(Text(cell), "-")
	}
	t.rows = append(t.rows, row)
}

// HideIfEmpty removes the column with that heading unless a row has something in it.
func (t *Table) HideIfEmpty(heading string) {
	i := slices.Index(t.rows[0], heading)
	if i < 0 || slices.ContainsFunc(t.rows[1:], func(row []string) bool { return row[i] != "-" }) {
		return
	}
	for r, row := range t.rows {
		t.rows[r] = slices.Delete(row, i, i+1)
	}
}

func (t *Table) String() string {
	for _, row := range t.rows {
		for i, cell := range row {
			t.widths[i] = max(t.widths[i], uniseg.StringWidth(cell))
		}
	}
	var out strings.Builder
	for _, row := range t.rows {
		last := len(row) - 1
		for i, cell := range row[:last] {
			out.WriteString(cell + strings.Repeat(" ", t.widths[i]-uniseg.StringWidth(cell)+2))
		}
		out.WriteString(row[last] + "\n")
	}
	return out.String()
}
