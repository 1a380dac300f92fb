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
	limited, free, proxy := db.LimitedRole(4), db.Role("free"), h.StartProxy(b, db.DSN)
	sessionPool := h.PgBouncer(b, free.DSN, "session", 32)
	for _, clients := range []int{1, 8} {
		compare(fmt.Sprintf("proxy, role with no queue, `pgbench -S -c %d`, against PgBouncer in session mode", clients), "a second", 7,
			pgbench(b, h.Via(b, proxy.Address, free.DSN), clients, 2, ""), pgbench(b, sessionPool, clients, 2, ""))
	}
	compare("proxy, role with a limit, `pgbench -S -c 1`, against PgBouncer in session mode", "a second", 5,
		pgbench(b, h.Via(b, proxy.Address, limited.DSN), 1, 2, ""), pgbench(b, sessionPool, 1, 2, ""))
	const script = plainBegin + "SELECT pg_sleep(0.005);\nCOMMIT;\n"
	compare("proxy, 32 clients, limit 4, 5 ms, against PgBouncer", "a second", 5,
		pgbench(b, h.Via(b, proxy.Address, limited.DSN), 32, 3, script), pgbench(b, h.PgBouncer(b, free.DSN, "transaction", 4), 32, 3, script))
}

func BenchmarkProxyMemory(b *testing.B) {
	db := h.NewDBOn(b, h.OwnServer(b, "max_connections=1100"))
	role := db.LimitedRole(4)
	measure := func(work string, use func(dsn string)) {
		proxy := h.StartProxy(b, db.DSN)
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
			h.Connect(b, dsn).Exec("SELECT 1")
		}
	})
}
