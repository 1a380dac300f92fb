package schema

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"text/template"

	"github.com/jackc/tern/v2/migrate"

	"github.com/pgslots/pgslots/migrations"
	"github.com/pgslots/pgslots/sql"
)

// Latest is the schema version that this release installs.
const Latest = 4

// source is the embedded SQL with its templates filled in, in the order it runs.
type source struct {
	begin string
	// One of these looks for publications that would carry the migrations' changes.
	warnIfPublished, refuseIfPublished string
	migrations                         []*migrate.Migration
	code, retire                       string
}

var loadSource = sync.OnceValues(func() (source, error) {
	loader, err := migrate.NewMigrator(context.Background(), nil, versionTable)
	if err != nil {
		return source{}, err
	}
	if err := loader.LoadMigrations(migrations.Files); err != nil {
		return source{}, err
	}
	loader.Data["version"] = len(loader.Migrations)

	codePackage, err := migrate.LoadCodePackage(sql.Files)
	if err != nil {
		return source{}, err
	}
	code, err := codePackage.Eval(loader.Data)
	if err != nil {
		return source{}, err
	}
	steps, err := template.ParseFS(sql.Files, "install/*.sql")
	if err != nil {
		return source{}, err
	}
	step := func(name, level string) string {
		var text strings.Builder
		loader.Data["level"] = level
		err = errors.Join(err, steps.ExecuteTemplate(&text, name, loader.Data))
		return text.String()
	}
	src := source{
		begin: step("start.sql", ""), migrations: loader.Migrations, code: code, retire: step("retire.sql", ""),
		warnIfPublished: step("publications.sql", "WARNING"), refuseIfPublished: step("publications.sql", "EXCEPTION"),
	}
	return src, err
})

// opening is all that runs before the migrations.
func (s source) opening(subscribersReady bool) string {
	if subscribersReady {
		return s.begin + s.warnIfPublished
	}
	return s.begin + s.refuseIfPublished
}

// Script returns what Migrate does as one SQL statement, for psql, Flyway and the like. Like Migrate it installs,
// upgrades from any earlier version, can be repeated, and refuses a newer schema or to stop a publication's subscribers.
func Script() (string, error) { return script(false) }

// PublisherScript is to MigratePublisher what Script is to Migrate.
func PublisherScript() (string, error) { return script(true) }

func script(subscribersReady bool) (string, error) {
	src, err := loadSource()
	if err != nil {
		return "", err
	}
	var steps strings.Builder
	for _, m := range src.migrations {
		fmt.Fprintf(&steps, "IF (SELECT version FROM %s) < %d THEN\n%sUPDATE %[1]s SET version = %[2]d;\nEND IF;\n",
			versionTable, m.Sequence, execute(m.UpSQL))
	}
	return fmt.Sprintf(`-- Installs or upgrades pgslots to schema version %d.
DO $pgslots$
DECLARE
    caller text[] := ARRAY[pg_catalog.current_setting('role'), pg_catalog.current_setting('lock_timeout'),
                           pg_catalog.current_setting('search_path')];
BEGIN
%s%s%sPERFORM set_config('role', caller[1], true), set_config('lock_timeout', caller[2], true),
        set_config('search_path', caller[3], true);
END
$pgslots$;
`, len(src.migrations), execute(src.opening(subscribersReady)), steps.String(), execute(src.code+src.retire)), nil
}

func execute(statements string) string {
	return "EXECUTE $step$\n" + strings.TrimSpace(statements) + "\n$step$;\n"
}
