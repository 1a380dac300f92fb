package page

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
)

const cookieName = "pgslots_monitor"

// access says who may read the site. Its password goes with any user name.
type access struct {
	password string
	// A password that was made here comes in a link, which trades it for a cookie. Browsers send a host's cookies to all of
	// its ports, where other users may listen, so the page and its cookie are in a folder that nobody can guess.
	folder, cookie string
}

// newAccess makes a password if it is given none.
func newAccess(password string) access {
	if password != "" {
		return access{password: password}
	}
	return access{password: rand.Text(), folder: "/" + strings.ToLower(rand.Text()[:12]), cookie: rand.Text()}
}

// link is the path and query that let a browser in. It is empty if the password was given, which is never shown.
func (a access) link() string {
	if a.folder == "" {
		return ""
	}
	return a.folder + "/?password=" + a.password
}

func (a access) guard(site http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, given, _ := r.BasicAuth()
		cookie, noCookie := r.Cookie(cookieName)
		switch isMade := a.folder != ""; {
		case isMade && r.URL.Path == a.folder+"/" && isSame(r.URL.Query().Get("password"), a.password):
			// With no Path, the cookie is for this folder, also under a reverse proxy's prefix. Strict would not
			// follow a link from another site. Secure needs TLS, which the monitor does not speak.
			http.SetCookie(w, &http.Cookie{Name: cookieName, Value: a.cookie, HttpOnly: true, SameSite: http.SameSiteLaxMode}) //nolint:gosec // see above
			w.Header().Set("Location", "./")
			w.WriteHeader(http.StatusSeeOther)
		case isMade && strings.HasPrefix(r.URL.Path, a.folder+"/") && noCookie == nil && isSame(cookie.Value, a.cookie):
			http.StripPrefix(a.folder, site).ServeHTTP(w, r)
		case isSame(given, a.password), isMade && r.URL.Path == "/metrics" && isLoopback(r.RemoteAddr) && isLoopback(r.Host):
			site.ServeHTTP(w, r)
		case isMade:
			http.Error(w, "Open the link that the monitor printed when it started.", http.StatusUnauthorized)
		default:
			w.Header().Set("WWW-Authenticate", `Basic realm="pgslots", charset="UTF-8"`)
			http.Error(w, "Give the monitor's password, with any user name.", http.StatusUnauthorized)
		}
	})
}

// isLoopback is asked of the Host too, since another site can point a name of its own at this address.
func isLoopback(host string) bool {
	name := (&url.URL{Host: host}).Hostname()
	address, err := netip.ParseAddr(name)
	return strings.EqualFold(name, "localhost") || err == nil && address.IsLoopback()
}

func isSame(given, secret string) bool {
	a, b := sha256.Sum256([]byte(given)), sha256.Sum256([]byte(secret))
	return subtle.ConstantTimeCompare(a[:], b[:]) == 1
}
