// Package page serves the monitor's one read-only page. The server draws all of it; a small script only keeps it fresh.
package page

import (
	"bytes"
	"crypto/sha256"
	"crypto/subtle"
	"embed"
	"html/template"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/monitor"
)

//go:embed static *.html
var files embed.FS

var templates = template.Must(template.New("").Funcs(template.FuncMap{
	// text spells out what would reorder or hide the text around it. The template escapes the rest.
	"text":         display.Text,
	"statement":    func(query string) string { return display.Text(display.Excerpt(query, 1024)) },
	"milliseconds": display.Milliseconds,
	"count":        display.Count,
}).ParseFS(files, "*.html"))

// Site is the page, its files and the metrics.
type Site struct {
	Monitor  *monitor.Monitor
	Database string
	// Password is asked for with any user name. With none, the site answers only to the names of loopback.
	Password string
	Metrics  http.Handler
}

// Handler serves the site.
func (s *Site) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", s.servePage)
	mux.Handle("GET /static/{file}", http.FileServerFS(files))
	mux.Handle("GET /metrics", s.Metrics)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy",
			"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Referrer-Policy", "no-referrer")
		w.Header().Set("Cache-Control", "no-store")
		switch _, given, _ := r.BasicAuth(); {
		case s.Password == "" && !isLoopback(r.Host):
			// Another site can point a name of its own at this address, and would then read the page as its own.
			http.Error(w, "Open this page as localhost or 127.0.0.1. To use another name, start the monitor with a password.", http.StatusForbidden)
		case s.Password != "" && !isSame(given, s.Password):
			w.Header().Set("WWW-Authenticate", `Basic realm="pgslots", charset="UTF-8"`)
			http.Error(w, "Give the monitor's password, with any user name.", http.StatusUnauthorized)
		default:
			mux.ServeHTTP(w, r)
		}
	})
}

func isLoopback(host string) bool {
	name := (&url.URL{Host: host}).Hostname()
	address, err := netip.ParseAddr(name)
	return strings.EqualFold(name, "localhost") || err == nil && address.IsLoopback()
}

func isSame(given, password string) bool {
	a, b := sha256.Sum256([]byte(given)), sha256.Sum256([]byte(password))
	return subtle.ConstantTimeCompare(a[:], b[:]) == 1
}

// content is what the templates draw. The script asks for one part at a time.
type content struct {
	request
	Database string
	Live     live
	Past     past
}

func (s *Site) servePage(w http.ResponseWriter, r *http.Request) {
	state := s.Monitor.State()
	c := content{request: readRequest(r, state), Database: s.Database}
	c.Live = newLive(c.request, state)
	name := "page"
	if part := r.URL.Query().Get("part"); part == "live" || part == "past" {
		name = part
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
