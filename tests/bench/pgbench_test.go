package bench_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// The two ways to open a transaction. Each is one message.
const (
	plainBegin     = "BEGIN;\n"
	acquiringBegin = "BEGIN \\; SELECT slot_acquire();\n"
)

const pointSelect = "\\set id random(1, 100000)\nSELECT abalance FROM pgbench_accounts WHERE aid = :id;\nCOMMIT;\n"

// accountsDB has pgbench's tables, open to all.
func accountsDB(b *testing.B, server ...string) *h.DB {
	db := h.NewDBOn(b, h.OwnServer(b, server...))
	h.Succeed(b, h.Tool(b, "pgbench", "--initialize", "--quiet", db.DSN))
	db.Admin.Exec("GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC")
	return db
}

// pgbench gives the transactions a second of a script, in the simple protocol. With no script it is pgbench -S.
// A longer run leaves out its first second, in which each new session compiles and plans.
func pgbench(b *testing.B, dsn string, clients, seconds int, script string) func() float64 {
	work := "--select-only"
	if script != "" {
		file := filepath.Join(b.TempDir(), "script.sql")
		h.Check(b, os.WriteFile(file, []byte(script), 0o600))
		work = "--file=" + file
	}
	return func() float64 {
		out := h.Succeed(b, h.Tool(b, "pgbench", "--no-vacuum", "--progress=1", "--client", strconv.Itoa(clients),
			"--time", strconv.Itoa(seconds), work, dsn))
		total := number(b, out.Stdout, `actually processed: (\d+)`)
		// Many logins can outlast the first second, and pgbench's own figure leaves them out.
		if seconds == 1 || clients > 32 {
			return number(b, out.Stdout, `tps = ([\d.]+)`)
		}
		return (total - number(b, out.Stderr, `progress: 1\.\d s, ([\d.]+) tps`)) / float64(seconds-1)
	}
}

// number is what the pattern's group matches.
func number(b *testing.B, text, pattern string) float64 {
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if match == nil {
		b.Fatalf("no %s in:\n%s", pattern, text)
	}
	value, err := strconv.ParseFloat(match[1], 64)
	h.Check(b, err)
	return value
}
