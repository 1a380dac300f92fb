// Package migrations embeds the numbered tern migrations that create pgslots' tables.
// Install them with package schema; this package is not a stable API.
package migrations

import "embed"

// Files holds the migrations.
//
//go:embed *.sql */*.sql
var Files embed.FS
