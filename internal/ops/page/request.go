package page

import (
	"fmt"
	"net/http"
	"net/url"
	"strconv"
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
	// typed is a time as it was typed. Chosen is the period that it or the address names, if any.
	typed     string
	Chosen    *history.Period
	ChosenErr error
	knowsZone bool
	// now is the database's clock, in the reader's zone.
	now time.Time
}

func readRequest(r *http.Request, state monitor.State) request {
	query := r.URL.Query()
	text := func(name string) string {
		return strings.ReplaceAll(strings.ToValidUTF8(query.Get(name), ""), "\x00", "")
	}
	req := request{Span: spans[0], Queue: text("queue"), typed: text("at"), now: time.Now()}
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
			req.now, req.knowsZone = req.now.In(zone), true
		}
	}
	second := func(name string) time.Time {
		if seconds, err := strconv.ParseInt(query.Get(name), 10, 38); err == nil && seconds > 0 {
			return time.Unix(seconds, 0)
		}
		return time.Time{}
	}
	var chosen history.Period
	switch peak, from, to := second("peak"), second("from"), second("to"); {
	case !peak.IsZero():
		chosen = history.Period{From: peak, To: peak.Add(req.Span.step - time.Millisecond)}
	case !from.IsZero() && to.After(from):
		chosen = history.Period{From: from, To: to.Add(-time.Millisecond)}
	case req.typed != "":
		chosen, req.ChosenErr = history.ParseMoment(req.typed, req.now)
	}
	if req.ChosenErr == nil && !chosen.From.IsZero() {
		req.Chosen = &history.Period{From: chosen.From.In(req.now.Location()), To: chosen.To.In(req.now.Location())}
	}
	return req
}

// fixedAddress names a typed time so that it is the same in any zone and on any day. It is empty if there is none to name.
func (r request) fixedAddress() string {
	if r.typed == "" || r.Chosen == nil || !r.knowsZone || r.Chosen.From.Unix() <= 0 {
		return ""
	}
	return r.LinkNow(r.Queue)
}

// LinkNow is the address of this view for a queue.
func (r request) LinkNow(queue string) string {
	if r.Chosen == nil {
		return r.Link(r.Span.Name, queue)
	}
	return fmt.Sprintf("%s&from=%d&to=%d", r.Link(r.Span.Name, queue), r.Chosen.From.Unix(), r.Chosen.To.Unix()+1)
}

// At is the text of the field for a time.
func (r request) At() string {
	if r.Chosen == nil {
		return r.typed
	}
	_, times, _ := strings.Cut(r.Chosen.String(), " ")
	return times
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
