//go:build !unix

package localpg

import (
	"errors"
	"syscall"
)

func processAttributes(string) (*syscall.SysProcAttr, error) {
	return nil, errors.New("starting a local PostgreSQL needs a Unix system: set PGSLOTS_TEST_DSN instead")
}
