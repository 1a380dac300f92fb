package slots_test

import (
	"fmt"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestOnlyARealMemberMayNameARolesQueueOrShareItsSlots(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, member := db.LimitedRole(2), db.Role("member")
	named, share := fmt.Sprintf("SELECT slot_try_acquire('%s')", role.Name), fmt.Sprintf("SELECT pgslots.slot_share(%d)", db.Hold(role).PID)
	s := db.Connect(member)
	// Before version 16, every administrator of a role is its member.
	if db.ServerVersion() >= 16 {
		db.Admin.Exec(fmt.Sprintf("GRANT %s TO %s WITH ADMIN TRUE, INHERIT FALSE, SET FALSE", role.Name, member.Name))
	}
	s.Fails("42501", named)
	s.Fails("42501", share)

	db.Admin.Exec(fmt.Sprintf("REVOKE %s FROM %s; ALTER ROLE %[2]s NOINHERIT; GRANT %[1]s TO %[2]s", role.Name, member.Name))
	h.Expect(s, true, named)
	h.Expect(s, true, share)
}
