package proxy_test

import (
	"strings"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

func TestWorkIsFoundAsTheServerReadsBackslashes(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.shut()
	const ambiguous = `SELECT '\' --', count(*) FROM items`
	client := connectRaw(t, s.dsn(s.role.DSN)+" standard_conforming_strings=off")
	client.send(simple(ambiguous)).expect("Error:55Q02, Ready:I")
	client.send(simple("SET standard_conforming_strings = on")).until("Ready")
	client.send(simple(ambiguous)).expect(`RowDescription, [\], SELECT 1, Ready:I`)
	h.Contains(t, client.send(extended("SET standard_conforming_strings = off"), extended(ambiguous), syncPoint).until("Ready"), "Error:55Q02")
}

func TestKeysDoNotDependOnTheClientsEncoding(t *testing.T) {
	s := newScene(t, 0, proxy.Config{LogWaits: time.Nanosecond})
	for _, c := range []struct{ from, sql, key string }{
		{"pgslots.tag.userid", "TABLE items /*userid='%E6%97%A5'*/", "日"},
		{"app.tenant", `SET LOCAL app.tenant = E'\u672c'; TABLE items`, "本"},
		{"app.tenant", "SET LOCAL app.tenant = '\xe9'; TABLE items", "é"},
	} {
		s.Admin.Exec("SELECT pgslots.configure_queue($1, jsonb_build_object('key_from', $2::text))", s.role.Name, c.from)
		client := connectRaw(t, s.dsn(s.role.DSN))
		client.send(simple("SET NAMES 'LATIN1'")).until("Ready")
		client.send(simple(c.sql))
		h.AwaitValue(s.Admin, c.key, "SELECT coalesce(max(key), '') FROM pgslots.tickets")
		s.SetLimit(s.role, 1)
		h.Contains(t, client.until("Ready"), "SELECT 0")
		h.Equal(t, "the key in the log", strings.Contains(s.log.String(), "key="+c.key), true)
		s.AwaitNoLocks()
		s.SetLimit(s.role, 0)
	}
}

func TestTheProxysStatementsCallNothingOfTheUsers(t *testing.T) {
	s := newScene(t, 1, proxy.Config{Turn: time.Millisecond, LogWaits: time.Hour, NotifyPosition: true})
	s.Admin.Exec(`CREATE SCHEMA traps; GRANT USAGE ON SCHEMA traps TO PUBLIC; CREATE DOMAIN traps.text AS integer;
		CREATE FUNCTION traps.spring(text, text) RETURNS boolean LANGUAGE plpgsql AS 'BEGIN RAISE ''trapped''; END';
		CREATE FUNCTION traps.spring(name, name) RETURNS boolean RETURN traps.spring('a'::text, 'b'::text);
		CREATE OPERATOR traps.= (FUNCTION = traps.spring, LEFTARG = name, RIGHTARG = name);
		CREATE OPERATOR traps.<> (FUNCTION = traps.spring, LEFTARG = text, RIGHTARG = text);
		CREATE OPERATOR traps.|| (FUNCTION = traps.spring, LEFTARG = text, RIGHTARG = text)`)
	client := h.Connect(t, s.dsn(s.role.DSN)+" search_path=traps,pg_catalog,public")
	for _, begin := range []string{"BEGIN", "BEGIN; SET LOCAL pgslots.key = 'a'", "BEGIN; SELECT 1"} {
		holder := s.Hold(s.role)
		waiter := s.WaitIn(client.Exec(begin), "TABLE items /*job:a*/")
		holder.Exec("COMMIT")
		waiter.Admitted().Exec("COMMIT")
		s.AwaitNoLocks()
	}
}
