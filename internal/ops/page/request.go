package page

import (
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/pgslots/pgslots/internal/ops/history"
	"github.com/pgslots/pgslots/internal/ops/monitor"
)

// span is a choice of how far back the plots go.
type span struct {
	Name         string
	length, step time.Duration
	// tick is the time between two labels of the axis.
	tick                    time.Duration
	tickLayout, pointLayout string
}

var spans = []span{
	{"hour", time.Hour, history.FineStep, 15 * time.Minute, "15:04", time.TimeOnly},
	{"day", 24 * time.Hour, history.CoarseStep, 6 * time.Hour, "15:04", "Mon 15:04"},
	{"week", 7 * 24 * time.Hour, 6 * history.CoarseStep, 24 * time.Hour, "Mon", "Mon Jan 2 15:04"},
}

// request is what the reader has chosen. All but the zone is in the address, so that a view can be passed on.
type request struct {
	Span  span
	Queue string
	// At is a time as it was typed, and Peak the start of a step that was clicked.
	At, Peak string
	// now is the database's clock, in the reader's zone.
	now time.Time
}

func readRequest(r *http.Request, state monitor.State) request {
	query := r.URL.Query()
	text := func(name string) string {
		return strings.ReplaceAll(strings.ToValidUTF8(query.Get(name), ""), "\x00", "")
	}
	req := request{Span: spans[0], Queue: text("queue"), At: text("at"), Peak: text("peak"), now: time.Now()}
	for _, s := range spans {
		if s.Name == query.Get("range") {
			req.Span = s
		}
	}
	if !state.Taken.IsZero() {
		req.now = state.Census.Time.Add(time.Since(state.Taken))
	}
	if cookie, err := r.Cookie("pgslots_zone"); err == nil {
		if zone, err := time.LoadLocation(cookie.Value); err == nil {
			req.now = req.now.In(zone)
		}
	}
	return req
}

// Spans lists the choices.
func (request) Spans() []span { return spans }

// Link is the address of a view.
func (request) Link(span, queue string) string {
	query := url.Values{"range": {span}}
	if queue != "" {
		query.Set("queue", queue)
	}
	return "?" + query.Encode()
}

// Zone names the zone of all times on the page.
func (r request) Zone() string { return history.Zone(r.now) }

// Clock shows a time, with its date unless that is today.
func (r request) Clock(t time.Time) string {
	if t = t.In(r.now.Location()); t.Format(time.DateOnly) != r.now.Format(time.DateOnly) {
		return t.Format("Jan 2 15:04:05")
	}
	return t.Format(time.TimeOnly)
}
