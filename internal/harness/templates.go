package harness

import (
	"context"
	"errors"
	"sync"

	"github.com/pgslots/pgslots/pgslots/pgtest"
	"github.com/pgslots/pgslots/pgslots/schema"
)

// templates are databases on the shared server, by the script that each has run in place of today's schema.
// A copy of one costs a tenth of running the script.
var templates = struct {
	sync.Mutex
	byScript map[string]*pgtest.Database
}{byScript: map[string]*pgtest.Database{}}

func templateAfter(t T, script string) string {
	t.Helper()
	templates.Lock()
	defer templates.Unlock()
	if templates.byScript[script] == nil {
		ctx := context.Background()
		db, err := Server.CreateDatabase(ctx)
		Check(t, err)
		_, err = schema.Uninstall(ctx, Config(t, db.DSN), false)
		Check(t, err)
		// A database cannot be copied while anyone is connected to it.
		Check(t, Connect(t, db.DSN).Exec(parseAsReleasesNeed).Exec(script).Conn.Close(ctx))
		templates.byScript[script] = db
	}
	return templates.byScript[script].Name
}

// newDBAfter creates a database in which only that script has run.
func newDBAfter(t T, script string) *DB {
	t.Helper()
	template := templateAfter(t, script)
	database := createDatabase(t, Server)
	server := Connect(t, Server.DSN).Exec("DROP DATABASE " + database.Name).Exec("CREATE DATABASE " + database.Name + " TEMPLATE " + template)
	Check(t, server.Conn.Close(context.Background()))
	return &DB{Database: database, T: t, Admin: Connect(t, database.DSN)}
}

func dropTemplates() (err error) {
	for _, db := range templates.byScript {
		err = errors.Join(err, db.Drop(context.Background()))
	}
	return err
}
