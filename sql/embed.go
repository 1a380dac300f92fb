// Package sql embeds the current definition of every pgslots function and view.
// Install them with package schema; this package is not a stable API.
package sql

import "embed"

// Files is a tern code package that starts at install.sql, plus the scripts that run around it.
//
//go:embed *.sql install slots batch history
var Files embed.FS
