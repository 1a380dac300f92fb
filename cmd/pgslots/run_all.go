package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/internal/sqltext"
)

// holdAll keeps a queue's work out, and waits for its holders to end. It also gives the variables that let the command in.
func holdAll(ctx context.Context, conn *pgx.Conn, call admit.Call) (hold *admit.Hold, env []string, err error) {
	timeout := ""
	if call.Timeout != 0 {
		timeout = *pgcall.Interval(&call.Timeout)
	}
	ownsSession, err := admit.OwnsSession(ctx, conn)
	if err != nil {
		return nil, nil, err
	}
	var state, pid string
	// Only closing the connection gives these locks up, also after an error.
	hold, err = admit.NewHold(ctx, conn, func(ctx context.Context, ask admit.Asker, forSession bool) (bool, error) {
		var lease []string
		if forSession {
			lease = []string{admit.LeaseSQL}
		}
		// The heartbeat shows that setting, which must therefore exist.
		if _, err := ask(ctx, lease, "pg_catalog.set_config('pgslots.admission', '', true)"); err != nil {
			return false, err
		}
		step := fmt.Sprintf("pg_catalog.concat(pgslots._hold_all(%s, %s, %t), ' ', pg_catalog.pg_backend_pid())",
			sqltext.Literal(call.Queue), sqltext.Literal(timeout), forSession)
		for {
			asked := time.Now()
			answer, err := ask(ctx, []string{"SET LOCAL statement_timeout = 0"}, step)
			// Each step reads the lock table, which may be large.
			if state, pid, _ = strings.Cut(answer, " "); state != "waiting" || !interrupt.Sleep(ctx, min(20*time.Millisecond+5*time.Since(asked), time.Second)) {
				return false, err
			}
		}
	})
	switch {
	case err != nil || state == "passed":
		return hold, nil, err
	case state == "unlimited":
		warn("no limit is in force for that queue or role, so its work goes on beside the command; give it a limit, or name a queue with --queue")
	}
	return hold, passVariables("pgslots-run-"+pid, !ownsSession), nil
}

// passVariables are read by libpq and most drivers. A connection string's own application_name wins over PGAPPNAME, but
// a pooler refuses a login with options that it does not know.
func passVariables(pass string, pooled bool) []string {
	env := []string{"PGSLOTS_PASS=" + pass}
	if name := os.Getenv("PGAPPNAME"); name == "" || pooled || strings.HasPrefix(name, "pgslots-run-") {
		env = append(env, "PGAPPNAME="+strings.TrimSpace(pass+" "+name))
	}
	if !pooled {
		env = append(env, "PGOPTIONS="+strings.TrimSpace(os.Getenv("PGOPTIONS")+" -c pgslots.pass="+pass))
	}
	return env
}
