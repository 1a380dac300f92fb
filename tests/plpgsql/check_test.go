//go:build plpgsqlcheck

// Package plpgsql_test lints the installed functions. It needs the plpgsql_check extension: see "make lint".
package plpgsql_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestMain(m *testing.M) { h.Main(m) }

const findings = `
SELECT coalesce(string_agg(format('%s line %s: %s: %s', p.oid::regproc, c.lineno, c.level, c.message), E'\n'), '')
FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang AND l.lanname = 'plpgsql',
     lint.plpgsql_check_function_tb(p.oid, coalesce((SELECT min(tgrelid) FROM pg_trigger WHERE tgfoid = p.oid), 0),
                                    fatal_errors => false, extra_warnings => true, security_warnings => true) c
WHERE p.pronamespace IN ('pgslots'::regnamespace, 'public'::regnamespace)`

func TestPlpgsqlCheckFindsNothing(t *testing.T) {
	db := h.NewDB(t)
	db.Admin.Exec("CREATE SCHEMA lint; CREATE EXTENSION plpgsql_check SCHEMA lint")
	h.Equal(t, "findings", h.Value[string](db.Admin, findings), "")

	db.Admin.Exec("CREATE FUNCTION pgslots.broken() RETURNS void LANGUAGE plpgsql AS 'BEGIN PERFORM missing FROM pgslots._queue; END'")
	h.Contains(t, h.Value[string](db.Admin, findings), "pgslots.broken", "missing")
}
