package harness

import (
	"context"
	"embed"
	"fmt"
	"strings"

	"github.com/pgslots/pgslots/pgslots/schema"
)

// Each file is what "pgslots migrate --print" gave in a release.
//
//go:embed released/*.sql
var released embed.FS

// ReleasedScripts maps each released schema version to the script that installs it.
func ReleasedScripts(t T) map[int]string {
	t.Helper()
	files, err := released.ReadDir("released")
	Check(t, err)
	scripts := map[int]string{}
	for _, file := range files {
		var version int
		_, err := fmt.Sscanf(file.Name(), "v%d.sql", &version)
		Check(t, err)
		script, err := released.ReadFile("released/" + file.Name())
		Check(t, err)
		scripts[version] = string(script)
	}
	return scripts
}

// NewEmptyDB creates a database without pgslots on the shared server.
func NewEmptyDB(t T) *DB {
	t.Helper()
	return newDBAfter(t, "")
}

// The releases themselves fail under other values.
const parseAsReleasesNeed = "SET standard_conforming_strings = on; SET array_nulls = on"

// NewReleasedDB creates a database as the release with that schema version left it. Upgrade brings it up to date.
func NewReleasedDB(t T, version int) *DB {
	t.Helper()
	script, found := ReleasedScripts(t)[version]
	if !found {
		t.Fatalf("no release has schema version %d", version)
	}
	db := newDBAfter(t, script)
	db.Admin.Exec(parseAsReleasesNeed).Exec(strings.ReplaceAll(parseAsReleasesNeed, "SET", "ALTER DATABASE "+db.Name+" SET"))
	return db
}

// Upgrade does what "pgslots migrate" does.
func (db *DB) Upgrade() schema.Result {
	db.T.Helper()
	config := Config(db.T, db.DSN)
	if Awkward {
		config.RuntimeParams["standard_conforming_strings"], config.RuntimeParams["array_nulls"] = "off", "off"
	}
	result, err := schema.Migrate(context.Background(), config)
	Check(db.T, err)
	return result
}
