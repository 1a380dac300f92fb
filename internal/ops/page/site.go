// Package page serves the monitor's one read-only page. The server draws all of it; a small script only keeps it fresh.
package page

import (
	"bytes"
	"embed"
	"html/template"
	"net/http"
	"strings"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/ops/monitor"
)

//go:embed static *.html
var files embed.FS

var templates = template.Must(template.New("").Funcs(template.FuncMap{
	// text spells out what would reorder or hide the text around it. The template escapes the rest.
	"text":         display.Text,
	"statement":    statement,
	"milliseconds": display.Milliseconds,
	"count":        display.Count,
}).ParseFS(files, "*.html"))

// statement keeps the lines, and says so if the server or the census has cut it.
func statement(query string) string {
	query = census.Statement(query)
	text := display.Lines(strings.TrimSpace(strings.ReplaceAll(query, "\r\n", "\n")))
	if census.IsCut(query) {
		return text + " … (cut here)"
	}
	return text
}

// Site is the page, its files and the metrics.
type Site struct {
	Monitor  *monitor.Monitor
	Database string
	Metrics  http.Handler
	// Password is made if it is empty.
	Password string
}

// Handler serves the site. If it makes the password, link is the path and query that let a browser in.
func (s *Site) Handler() (handler http.Handler, link string) {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", s.servePage)
	mux.Handle("GET /static/{file}", http.FileServerFS(files))
	mux.Handle("GET /metrics", s.Metrics)
	access := newAccess(s.Password)
	guarded := access.guard(mux)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy",
			"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Referrer-Policy", "no-referrer")
		w.Header().Set("Cache-Control", "no-store")
		guarded.ServeHTTP(w, r)
	}), access.link()
}

// content is what the templates draw. The script asks for one part at a time.
type content struct {
	request
	Database string
	// HasLink says that a restart of the monitor shuts the reader out.
	HasLink bool
	Live    live
	Past    past
}

func (s *Site) servePage(w http.ResponseWriter, r *http.Request) {
	state := s.Monitor.State()
	c := content{request: readRequest(r, state), Database: s.Database, HasLink: s.Password == ""}
	c.Live = newLive(c.request, state)
	name := "page"
	if part := r.URL.Query().Get("part"); part == "live" || part == "past" {
		name = part
	}
	if address := c.fixedAddress(); name == "page" && address != "" {
		w.Header().Set("Location", address) // As it is, so that it holds under a reverse proxy's prefix.
		w.WriteHeader(http.StatusSeeOther)
		return
	}
	if name != "live" {
		c.Past = s.readPast(r.Context(), c.request, state)
	}
	var html bytes.Buffer
	if err := templates.ExecuteTemplate(&html, name, c); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	if name == "past" && c.Past.Err != "" {
		w.WriteHeader(http.StatusServiceUnavailable) // The script then keeps the plots that it has.
	}
	_, _ = w.Write(html.Bytes())
}
