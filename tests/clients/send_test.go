//go:build clients

package clients_test

import (
	"os"
	"path/filepath"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestSendOnAGORMTransaction(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("SELECT pgslots.batch_set_destination('d')")
	source, err := os.ReadFile("testdata/send_gorm.go")
	h.Check(t, err)
	file := filepath.Join(t.TempDir(), "send.go")
	h.Check(t, os.WriteFile(file, source, 0o600))
	h.Equal(t, "output", h.Succeed(t, connecting(t, db.DSN, interpreter(t, file))).Stdout, "false undone\nfalse <nil>\ntrue <nil>\n")
	h.Expect(db.Admin, "<nil>", "SELECT string_agg(payload, ' ') FROM pgslots.batch_peek('d')")
}
