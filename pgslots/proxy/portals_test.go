package proxy_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

func TestPortalsAndCursorsLastAsOnADirectConnection(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	s.Admin.Exec("INSERT INTO items VALUES (1), (2), (3)")
	bound := func(sql string) messages {
		return messages{&pgproto3.Parse{Query: sql}, &pgproto3.Bind{DestinationPortal: "p"}}
	}
	run := func(portal string, rows uint32) messages {
		return messages{&pgproto3.Execute{Portal: portal, MaxRows: rows}}
	}
	described := messages{&pgproto3.Describe{ObjectType: 'P', Name: "p"}}
	synced := func(groups ...messages) messages { return slices.Concat(append(groups, syncPoint)...) }
	begin, work, declare := simple("BEGIN"), simple("TABLE items"), "DECLARE c CURSOR FOR TABLE items"
	scripts := [][]messages{
		{simple(declare), simple("FETCH c")},
		{synced(extended(declare)), simple("FETCH c")},
		{synced(extended(declare), extended("FETCH c"))},
		{synced(extended("SELECT 1"), extended(declare), extended("FETCH c"))},
		{synced(extended("SET work_mem = 100"), extended(declare), extended("FETCH c"))},
		{synced(messages{&pgproto3.Parse{Name: "a", Query: "TABLE items"}}, extended(declare), extended("FETCH c"))},
		{synced(messages{&pgproto3.Parse{Query: "VACUUM items"}}, flush, messages{&pgproto3.Bind{}, &pgproto3.Execute{}})},
		{append(extended("SELECT 1"), simple(declare)...)},
		{append(extended("SET work_mem = 100"), simple(declare)...)},
		{simple(declare + "; FETCH c"), simple("FETCH c")},
		{simple("DECLARE c CURSOR WITH HOLD FOR TABLE items"), simple("FETCH c"), synced(run("c", 1)), work, simple("FETCH c")},
		{begin, simple(declare), synced(run("c", 1)), simple("COMMIT"), synced(run("c", 1))},
	}
	for _, sql := range []string{"", "SHOW work_mem", "SET work_mem = 100", "SELECT 1", "TABLE items"} {
		for _, first := range []messages{bound(sql), slices.Concat(bound(sql), run("p", 1)), slices.Concat(bound(sql), run("p", 0))} {
			scripts = append(scripts,
				[]messages{begin, synced(first), work, synced(described, run("p", 0)), synced(bound(sql))},
				[]messages{synced(first, extended("TABLE items"), described, run("p", 0)), synced(run("p", 0))})
		}
	}
	scripts = append(scripts, []messages{synced(bound("BEGIN"), run("p", 0)), work, synced(described)})
	proxied, direct := connectRaw(t, s.dsn(s.role.DSN)), connectRaw(t, s.role.DSN)
	for i, script := range scripts {
		for _, group := range append(script, simple("ROLLBACK"), simple("DISCARD ALL")) {
			h.Equal(t, fmt.Sprint("an answer in script ", i), proxied.send(group).until("Ready"), direct.send(group).until("Ready"))
		}
		for _, client := range []*raw{proxied, direct} {
			h.Check(t, client.SetDeadline(time.Now().Add(h.Patience)))
		}
	}
}
