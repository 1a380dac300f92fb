package stopped_test

import (
	"fmt"
	"sync"
	"syscall"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestAProgramThatIsStoppedAsItWaitsOrHoldsStopsNobodyElse(t *testing.T) {
	t.Parallel()
	var cases sync.WaitGroup
	defer cases.Wait()
	db := h.NewDB(t)
	for _, c := range []struct {
		program string
		// absent says that the slot is freed only once the slice in which the program stopped has ended.
		absent  bool
		timeout string
	}{{"proxy", false, "13s"}, {"proxy", true, "13s"}, {"run", false, "28s"}, {"run", true, "13s"}} {
		role := db.LimitedRole(1)
		sideBySide(t, &cases, fmt.Sprintf("%s, absent %t", c.program, c.absent), func(t *testing.T) {
			holder, watcher := h.Connect(t, role.DSN).Exec(h.Acquire), h.Connect(t, db.DSN)
			var program *h.Daemon
			if c.program == "proxy" {
				proxy := h.StartProxy(t, db.DSN)
				program = proxy.Daemon
				h.Connect(t, h.Via(t, proxy.Address, role.DSN)).Start("SELECT random()")
			} else {
				program = h.Start(t, h.CLI(t, nil, "run", "--dsn", role.DSN, "--", "true"))
			}
			h.AwaitValue(watcher, 2, "SELECT count(*) FROM pgslots.tickets WHERE queue = $1", role.Name)
			h.Check(t, program.Signal(syscall.SIGSTOP))
			if c.absent {
				h.AwaitValue(watcher, "idle", "SELECT state FROM pg_stat_activity WHERE usename = $1 AND pid <> $2", role.Name, holder.PID)
			}
			holder.Exec("COMMIT; " + acquire(c.timeout))
			h.Check(t, program.Kill())
		})
	}
}
