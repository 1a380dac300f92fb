package page

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/history"
)

// plot places its labels by percentages and stretches only its shapes, so that the text has one size at any width.
type plot struct {
	Class, Title string
	// Area, Line and Events are paths, in steps from the left and in values from the top.
	Area, Line, Events string
	Steps              int
	Top                int64
	Across, Along      []tick
	// Chosen is where the chosen time is, if anywhere.
	Chosen string
}

type tick struct{ At, Label string }

// window is the time that the plots cover, which ends with the current step.
type window struct {
	span
	from time.Time
}

func newWindow(r request) window {
	return window{r.Span, r.now.Truncate(r.Span.step).Add(r.Span.step - r.Span.length)}
}

func (w window) share(t time.Time) float64 {
	return math.Round(min(max(float64(t.Sub(w.from))/float64(w.length), 0), 1)*1e4) / 1e4
}

func percent(share float64) string { return strconv.FormatFloat(share*100, 'f', 2, 64) + "%" }

// scale is the round distances between an axis' lines, ascending, and how a value is shown.
type scale struct {
	strides []int64
	label   func(int64) string
}

const second, minute, hour = 1000, 60_000, 3_600_000

var (
	counts    = scale{[]int64{1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000}, humanize.Comma}
	durations = scale{[]int64{250, 500, second, 2 * second, 5 * second, 10 * second, 15 * second, 30 * second,
		minute, 2 * minute, 5 * minute, 10 * minute, 15 * minute, 30 * minute, hour, 2 * hour, 6 * hour, 12 * hour, 24 * hour}, display.Milliseconds}
)

// lines gives at most four strides that reach the value, and the top that they come to.
func (s scale) lines(highest int64) (ticks []tick, top int64) {
	var stride int64
	for i := 0; stride*4 < max(highest, 1); i++ {
		if stride *= 2; i < len(s.strides) {
			stride = s.strides[i]
		}
	}
	top = max((highest+stride-1)/stride, 1) * stride
	for value := int64(0); value <= top; value += stride {
		ticks = append(ticks, tick{percent(1 - float64(value)/float64(top)), s.label(value)})
	}
	return ticks, top
}

// times marks round times of the reader's clock.
func (w window) times() (ticks []tick) {
	year, month, day := w.from.Date()
	for minutes := 0; ; minutes += int(w.tick.Minutes()) {
		t := time.Date(year, month, day, 0, minutes, 0, 0, w.from.Location())
		if t.Sub(w.from) > w.length {
			return ticks
		}
		if !t.Before(w.from) {
			ticks = append(ticks, tick{percent(w.share(t)), t.Format(w.tickLayout)})
		}
	}
}

// plot fills the area under one value, and draws another as a line where it is not negative. Steps with no sample stay blank.
func (w window) plot(class, title string, peaks []history.Peak, s scale, filled, lined func(history.Peak) int64) plot {
	if lined == nil {
		lined = func(history.Peak) int64 { return -1 }
	}
	p := plot{Class: class, Title: title, Steps: int(w.length / w.step), Along: w.times()}
	var highest int64
	for _, peak := range peaks {
		highest = max(highest, filled(peak), lined(peak))
	}
	p.Across, p.Top = s.lines(highest)

	var area, line strings.Builder
	lineEnd := -1
	for _, peak := range peaks {
		x := int(peak.Start.Sub(w.from) / w.step)
		if value := filled(peak); value > 0 {
			fmt.Fprintf(&area, "M%d %dv%dh1v%dz", x, p.Top, -value, value)
		}
		if value := lined(peak); value >= 0 {
			if x != lineEnd {
				fmt.Fprintf(&line, "M%d %d", x, p.Top-value)
			}
			fmt.Fprintf(&line, "V%dh1", p.Top-value)
			lineEnd = x + 1
		}
	}
	p.Area, p.Line = area.String(), line.String()
	return p
}
