package cli_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"strings"
	"syscall"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

// get returns the status code and then the body.
func get(t *testing.T, address string, adjust ...func(*http.Request)) string {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, address, nil)
	h.Check(t, err)
	for _, change := range adjust {
		change(request)
	}
	response, err := http.DefaultClient.Do(request)
	h.Check(t, err)
	body, err := io.ReadAll(response.Body)
	h.Check(t, errors.Join(err, response.Body.Close()))
	return fmt.Sprintf("status %d\n%s", response.StatusCode, body)
}

// logIn follows the link as a browser does. It returns where that ends, and what adds the cookies for an address to a request.
func logIn(t *testing.T, link string) (page string, loggedIn func(*http.Request)) {
	t.Helper()
	jar, err := cookiejar.New(nil)
	h.Check(t, err)
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, link, nil)
	h.Check(t, err)
	response, err := (&http.Client{Jar: jar}).Do(request)
	h.Check(t, err)
	h.Check(t, response.Body.Close())
	h.Equal(t, "the link's status", response.StatusCode, http.StatusOK)
	return response.Request.URL.String(), func(r *http.Request) {
		for _, cookie := range jar.Cookies(r.URL) {
			r.AddCookie(cookie)
		}
	}
}

func TestWithNoPasswordSetOnlyTheLinkOpensThePageAndTheMetricsTellNoSecret(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_from": "app.tenant"}')`, role.Name)
	db.Connect(role).Exec("SET app.tenant = 'secret tenant'; SET application_name = 'secret program'").Exec(h.Acquire).Exec("SELECT 'secret statement'")
	serve := func(command string) *h.Daemon {
		return h.Start(t, h.CLI(t, nil, command, "--listen", "127.0.0.1:0", "--older-than", "1ms", "--dsn", db.DSN))
	}
	monitor := serve("monitor")
	link, err := url.Parse(monitor.AwaitOutput(`Open the page at (\S+)\n`))
	h.Check(t, err)
	root, password := "http://"+link.Host+"/", link.Query().Get("password")

	page, loggedIn := logIn(t, link.String())
	shown := get(t, page, loggedIn)
	h.Contains(t, shown, "status 200", "secret statement", "secret tenant")
	h.Equal(t, "the password in the address or the page", strings.Contains(page+shown, password), false)
	h.Contains(t, get(t, root, func(r *http.Request) { r.SetBasicAuth("anyone", password) }), "secret statement")
	for _, address := range []string{root, root + "?part=live", root + "metrics/../", page, page + "?part=past", page + "?password=", page + "?password=guess"} {
		h.Contains(t, get(t, address), "status 401", "Open the link")
	}
	elsewhere := &http.Request{URL: &url.URL{Scheme: "http", Host: "127.0.0.1:8080", Path: "/"}, Header: http.Header{}}
	loggedIn(elsewhere)
	h.Equal(t, "cookies for another user's server on this machine", len(elsewhere.Cookies()), 0)

	for _, metrics := range []string{monitor.Scrape(), serve("metrics").Scrape()} {
		h.Contains(t, metrics, "pgslots_queue_active{", "old_holders")
		h.Equal(t, "a statement, a key or a program among the metrics", strings.Contains(metrics, "secret"), false)
	}
	h.Contains(t, get(t, root+"metrics", func(r *http.Request) { r.Host = "localhost.example" }), "status 401")
	h.Equal(t, "times that the password was printed", strings.Count(monitor.Output.String(), password), 1)
}

func TestTheMonitorRecordsWhatHistoryLists(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	h.Contains(t, succeed(db, "history").Stderr, "pgslots monitor")
	holder := db.Hold(role).Exec("SELECT '\x1b[2J<b>'")
	waiter := db.Wait(role)
	monitor := h.Start(t, h.CLI(t, nil, "monitor", "--listen", "127.0.0.1:0", "--dsn", db.DSN))
	link := monitor.AwaitOutput(`Open the page at (\S+)\n`)
	holder.Exec("COMMIT")
	waiter.Admitted()
	h.AwaitValue(db.Admin, 1, "SELECT count(*) FROM pgslots.history_tickets WHERE state = 'admitted'")

	var wait struct {
		Queue, Role, Query string
		PID                int
		Since              time.Time
		WaitedMs           int64 `json:"waited_ms"`
		Holders            []struct {
			PID   int
			Query string
		}
	}
	h.Check(t, json.Unmarshal([]byte(succeed(db, "history", "--since", "2 days", "--queue", role.Name, "--json").Stdout), &wait))
	h.Equal(t, "the wait", fmt.Sprint(wait.Queue, wait.Role, wait.Query, wait.PID, wait.Holders),
		fmt.Sprintf("%s%[1]s%s%d [{%d SELECT '\x1b[2J<b>'}]", role.Name, h.Acquire, waiter.PID, holder.PID))
	h.Expect(db.Admin, wait.Since.UnixMilli()+wait.WaitedMs, "SELECT (extract(epoch FROM since) * 1000)::bigint FROM pgslots.tickets")

	tokyo := func(moment time.Time) h.Output {
		at := moment.In(time.FixedZone("", 9*3600)).Format("15:04")
		return h.Succeed(t, h.CLI(t, []string{"TZ=Asia/Tokyo"}, "history", "--at", at, "--dsn", db.DSN))
	}
	h.Contains(t, tokyo(wait.Since).Stdout, "Asia/Tokyo (UTC+09:00)", fmt.Sprint(waiter.PID), fmt.Sprint(holder.PID), `\x1b[2J<b>`)
	earlier := tokyo(wait.Since.Add(-time.Hour))
	h.Contains(t, earlier.Stdout+earlier.Stderr, "No wait was seen", "has samples only from")
	h.Contains(t, run(db, "history", "--queue", "nowhere").Stderr, "does not exist")
	h.Equal(t, "exit code for a bad time", run(db, "history", "--at", "3").Code, 2)

	h.Contains(t, monitor.Scrape(), "pgslots_queue_active{", fmt.Sprintf("pgslots_monitor_recording{database=%q} 1", db.Name))
	page, loggedIn := logIn(t, link)
	h.Contains(t, get(t, page+"?range=week&at=today", loggedIn), "status 200", role.Name, `\x1b[2J&lt;b&gt;`)
	h.Contains(t, get(t, page+"?at=%00%ff&queue=%00%ff&peak=-1&range=year", loggedIn), "status 200", role.Name)
	h.Contains(t, get(t, page, loggedIn, func(r *http.Request) { r.Method = http.MethodPost }), "status 405")
	h.Check(t, monitor.Signal(syscall.SIGTERM))
	h.Equal(t, "exit code", monitor.ExitCode(), 0)
}

func TestTheMonitorAsksForItsPasswordAndSaysWhatItsRoleLacks(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, watcher := db.LimitedRole(1), db.Role("watcher")
	db.Hold(role).Exec("SELECT 'secret'")

	monitor := h.Start(t, h.CLI(t, []string{"PGSLOTS_MONITOR_PASSWORD=sesame"}, "monitor", "--listen", "127.0.0.1:0", "--dsn", watcher.DSN))
	page := monitor.AwaitOutput(`page=(\S+)`)
	as := func(password string) func(*http.Request) {
		return func(r *http.Request) { r.SetBasicAuth("anyone", password) }
	}
	h.Contains(t, get(t, page), "status 401")
	h.Contains(t, get(t, page+"metrics", as("guess")), "status 401")
	shown := get(t, page, as("sesame"))
	h.Contains(t, shown, "status 200", "not being recorded", "GRANT EXECUTE", "pg_read_all_stats")
	h.Equal(t, "another role's statement shown", strings.Contains(shown, "secret"), false)

	db.Admin.Exec("GRANT EXECUTE ON FUNCTION pgslots.history_record, pgslots.history_prune TO " + watcher.Name)
	monitor.AwaitOutput("recording the history again")
	h.Expect(db.Admin, 1, "SELECT max(active) FROM pgslots.history_levels")
	h.Equal(t, "the password printed", strings.Contains(monitor.Output.String(), "sesame"), false)
}
