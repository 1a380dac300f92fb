package bench_test

import (
	"context"
	"fmt"
	"io"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func BenchmarkProxyThroughput(b *testing.B) {
	db := accountsDB(b, "max_connections=100")
	limited, free := db.LimitedRole(4), db.Role("free")
	sessionPool, transactionPool := h.PgBouncer(b, free.DSN, "session", 32), h.PgBouncer(b, free.DSN, "transaction", 4)
	for _, c := range []struct {
		name, work, turn, dsn, peer, script string
		clients                             int
	}{
		{"Turns8", "point selects, 8 clients, limit 4, turns of 10 ms", "10ms", limited.DSN, transactionPool, "", 8},
		{"Turns1", "point selects, 1 client, limit 4, turns of 10 ms", "10ms", limited.DSN, transactionPool, "", 1},
		{"NoTurn1", "point selects, 1 client, limit 4, no turn", "0", limited.DSN, transactionPool, "", 1},
		{"Sleep", "5 ms, 32 clients, limit 4, no turn", "0", limited.DSN, transactionPool, plainBegin + "SELECT pg_sleep(0.005);\nCOMMIT;\n", 32},
		{"Free", "point selects, 8 clients, no queue", "0", free.DSN, sessionPool, "", 8},
	} {
		b.Run(c.name, func(b *testing.B) {
			ours := h.Via(b, h.StartProxy(b, db.DSN, "--turn", c.turn).Address, c.dsn)
			compare("proxy, "+c.work+", against PgBouncer", "a second", 5, pgbench(b, ours, c.clients, 3, c.script), pgbench(b, c.peer, c.clients, 3, c.script))
		})
	}
}

func BenchmarkProxyMemory(b *testing.B) {
	db := h.NewDBOn(b, h.OwnServer(b, "max_connections=1100"))
	role := db.LimitedRole(4)
	measure := func(work string, use func(dsn string)) {
		proxy := h.StartProxy(b, db.DSN, "--max-connections", "1000")
		use(h.Via(b, proxy.Address, role.DSN))
		fmt.Printf("| proxy's peak RSS, %s | %s MB | |\n", work, figure(peakResident(b, proxy.Pid)))
	}
	measure("a 1 GB result and one row of 200 MB", func(dsn string) {
		s := h.Connect(b, dsn)
		tag, err := s.Conn.PgConn().CopyTo(context.Background(), io.Discard, "COPY (SELECT repeat('x', 200000000)) TO STDOUT")
		h.Check(b, err)
		h.Equal(b, "large rows", tag.RowsAffected(), 1)
		tag, err = s.Conn.PgConn().ExecParams(context.Background(), "SELECT repeat('x', 1000) FROM generate_series(1, 1000000)", nil, nil, nil, nil).Close()
		h.Check(b, err)
		h.Equal(b, "rows", tag.RowsAffected(), 1_000_000)
	})
	measure("1,000 idle connections", func(dsn string) {
		for range 1000 {
			h.Connect(b, dsn).Exec("SELECT random()")
		}
	})
}
