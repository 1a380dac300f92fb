// Package localpg runs throwaway PostgreSQL clusters from installed binaries.
package localpg

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// ErrNoBinaries means that no PostgreSQL server is installed in any of the usual places.
var ErrNoBinaries = errors.New("no PostgreSQL server binaries found: install PostgreSQL, or name their folder in PGSLOTS_PG_BIN")

var usualFolders = []string{
	"/usr/lib/postgresql/1[4-9]/bin",
	"/usr/pgsql-1[4-9]/bin",
	"/usr/libexec/postgresql1[4-9]",
	"/opt/homebrew/opt/postgresql@1[4-9]/bin",
	"/usr/local/opt/postgresql@1[4-9]/bin",
	"/Applications/Postgres.app/Contents/Versions/1[4-9]/bin",
}

// FindBinaries returns the folder that holds initdb and postgres.
func FindBinaries() (string, error) {
	if folder := os.Getenv("PGSLOTS_PG_BIN"); folder != "" {
		if !hasServer(folder) {
			return "", fmt.Errorf("PGSLOTS_PG_BIN is %q, which has no initdb and postgres: name PostgreSQL's bin folder", folder)
		}
		return filepath.Abs(folder)
	}
	var candidates []string
	if initdb, err := exec.LookPath("initdb"); err == nil {
		target, _ := filepath.EvalSymlinks(initdb)
		candidates = append(candidates, filepath.Dir(cmp.Or(target, initdb)))
	}
	for _, pattern := range usualFolders {
		versions, _ := filepath.Glob(pattern)
		slices.Reverse(versions)
		candidates = append(candidates, versions...)
	}
	if i := slices.IndexFunc(candidates, hasServer); i >= 0 {
		return candidates[i], nil
	}
	return "", ErrNoBinaries
}

func hasServer(folder string) bool {
	_, initdbErr := exec.LookPath(filepath.Join(folder, "initdb"))
	_, postgresErr := exec.LookPath(filepath.Join(folder, "postgres"))
	return initdbErr == nil && postgresErr == nil
}
