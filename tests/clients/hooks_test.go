//go:build clients

package clients_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestPostgRESTsStatementsTakeASlotInItsHook(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	authenticator, user := db.Role("authenticator"), db.Role("authenticated")
	db.Admin.Exec("ALTER ROLE " + authenticator.Name + " NOINHERIT; GRANT " + user.Name + " TO " + authenticator.Name)
	db.Admin.Exec(strings.ReplaceAll(firstProgram(t, "recipes.md", "PostgREST"), "authenticator", authenticator.Name))
	h.Expect(db.Admin, "4 4 00:00:02", "SELECT concat_ws(' ', active_limit, max_waiting, queue_timeout) FROM pgslots.queues")
	configure := func(settings string) {
		db.Admin.Exec("SELECT pgslots.configure_queue($1, $2)", authenticator.Name, settings)
	}
	hook := "SELECT " + h.Value[string](db.Connect(authenticator), "SHOW pgrst.db_pre_request") + "()"
	request := func(mode, claims string) *h.Session {
		return db.Connect(authenticator).Exec("BEGIN ISOLATION LEVEL READ COMMITTED "+mode).
			Exec("SELECT set_config('search_path', 'api', true), set_config('role', $1, true), set_config('request.jwt.claims', $2, true)", user.Name, claims)
	}

	configure(`{"active_limit": 1, "queue_timeout": null}`)
	get, post := request("READ ONLY", `{"sub": "acme"}`).Exec(hook), request("READ WRITE", "")
	h.Expect(db.Admin, "acme", "SELECT key FROM pgslots.tickets")
	admitted := post.Start(hook)
	db.AwaitCounts(1, 1)
	get.Exec("COMMIT")
	h.Check(t, h.Receive(t, "the second request's slot", admitted))
	db.AwaitCounts(1, 0)
	post.Exec("COMMIT")

	for _, r := range refusals {
		configure(r.settings)
		request("READ ONLY", `{"sub": "acme"}`).Fails("PT"+r.status, hook)
	}
	db.AwaitNoLocks()
}

func TestGooseInstallsThePrintedScript(t *testing.T) {
	t.Parallel()
	db, folder := h.NewEmptyDB(t), t.TempDir()
	h.Check(t, os.Mkdir(filepath.Join(folder, "migrations"), 0o700))
	cmd := connecting(t, db.DSN, []string{"sh", "-ec", firstProgram(t, "install.md", "With your own migration tool")})
	cmd.Dir = folder
	cmd.Env = append(cmd.Env, "DATABASE_URL="+db.DSN, "PATH="+filepath.Dir(h.CLI(t, nil).Path)+":"+os.Getenv("PATH"))
	h.Succeed(t, cmd)
	db.Hold(db.LimitedRole(1))
	db.AwaitCounts(1, 0)
}
