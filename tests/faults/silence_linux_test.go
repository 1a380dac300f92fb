package faults_test

import (
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	h "github.com/pgslots/pgslots/internal/harness"
)

// silence has the session's own socket drop all that reaches it, so that the server gets neither an ACK nor a reset.
func silence(t *testing.T, s *h.Session) {
	socket, err := s.Conn.PgConn().Conn().(*net.TCPConn).SyscallConn()
	h.Check(t, err)
	dropAll := &unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
	h.Check(t, socket.Control(func(fd uintptr) {
		h.Check(t, unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, dropAll))
	}))
}

func TestSettingsBoundHowLongASilentHostKeepsItsSlot(t *testing.T) {
	t.Parallel()
	db := h.NewDBOn(t, h.OwnServer(t))
	role := db.LimitedRole(10)
	holds := func(s *h.Session) bool {
		return h.Value[bool](db.Admin, "SELECT EXISTS (SELECT FROM pgslots.tickets WHERE pid = $1)", s.PID)
	}
	const keepalives = "SET tcp_keepalives_idle = 1; SET tcp_keepalives_interval = 1; SET tcp_keepalives_count = 1"
	const busy, sending = "SELECT pg_sleep(600)", "SELECT repeat('x', 100000) FROM pg_advisory_xact_lock_shared(1)"
	cases := []struct {
		name, settings, doing string
		freed                 bool
		session               *h.Session
	}{
		{name: "idle, with the defaults"},
		{name: "busy, with keepalives alone", settings: keepalives, doing: busy},
		{name: "sending, with keepalives alone", settings: keepalives, doing: sending},
		{name: "idle, with keepalives", settings: keepalives, freed: true},
		{name: "busy, with keepalives and the check", settings: keepalives + "; SET client_connection_check_interval = '1s'", doing: busy, freed: true},
		{name: "sending, with tcp_user_timeout", settings: "SET tcp_user_timeout = '3s'", doing: sending, freed: true},
	}
	db.Admin.Exec("SELECT pg_advisory_lock(1)")
	for i, c := range cases {
		s := db.Connect(role).Exec(c.settings).Exec(h.Acquire)
		if c.doing != "" {
			s.Start(c.doing)
			h.AwaitValue(db.Admin, true, "SELECT query = $2 FROM pg_stat_activity WHERE pid = $1", s.PID, c.doing)
		}
		silence(t, s)
		cases[i].session = s
	}
	silent := time.Now()
	db.Admin.Exec("SELECT pg_advisory_unlock(1)")

	for _, c := range cases {
		if c.freed {
			h.Await(t, c.name+": holding", false, func() bool { return holds(c.session) })
			t.Logf("%s: free after %.1f s", c.name, time.Since(silent).Seconds())
		}
	}
	for _, c := range cases {
		h.Equal(t, c.name+": holding", holds(c.session), !c.freed)
	}
}
