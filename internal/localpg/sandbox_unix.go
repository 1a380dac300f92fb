//go:build unix

package localpg

import (
	"fmt"
	"os"
	"os/user"
	"strconv"
	"syscall"
)

// processAttributes keeps the terminal's Ctrl-C from a child, and drops root, which PostgreSQL refuses. It hands
// dir to the account that it picks.
func processAttributes(dir string) (*syscall.SysProcAttr, error) {
	attributes := &syscall.SysProcAttr{Setpgid: true}
	if os.Geteuid() != 0 {
		return attributes, nil
	}
	account, err := user.Lookup("nobody")
	if err != nil {
		return nil, fmt.Errorf("PostgreSQL does not run as root, so run this as another user: %w", err)
	}
	uid, err := strconv.ParseInt(account.Uid, 10, 64)
	if err != nil {
		return nil, err
	}
	gid, err := strconv.ParseInt(account.Gid, 10, 64)
	if err != nil {
		return nil, err
	}
	attributes.Credential = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)} //nolint:gosec // macOS calls nobody -2
	return attributes, os.Chown(dir, int(uid), int(gid))
}
