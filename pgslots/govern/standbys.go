package govern

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
)

// longestAbsence is how long a standby with no replication slot is expected back.
const longestAbsence = time.Hour

var errNoStandby = errors.New("no standby is connected; connect one, or if there is to be none, govern without the replica lag")

// standby is one that is connected, or else a replication slot that nobody uses, which has no pid.
type standby struct {
	pid                 int
	name, address, slot string
	replayed            int64
	lag                 time.Duration
	// reply is the time of its last message, by its own clock.
	reply int64
}

// On a standby, the server is itself one of those that replay, and its unused slots may be copies that are kept for a
// failover. Backups and logical subscribers are not standbys.
const standbysSQL = `
SELECT r.pid, r.application_name, coalesce(host(r.client_addr), 'this machine'),
       CASE WHEN NOT l.temporary AND NOT pg_is_in_recovery() THEN l.slot_name::text ELSE '' END,
       (r.replay_lsn - '0/0')::bigint, coalesce(extract(epoch FROM r.replay_lag) * 1e9, 0)::bigint, coalesce(extract(epoch FROM r.reply_time) * 1e6, 0)::bigint
FROM pg_stat_replication r LEFT JOIN pg_replication_slots l ON l.active_pid = r.pid
WHERE r.replay_lsn IS NOT NULL AND l.slot_type IS DISTINCT FROM 'logical'
UNION ALL
SELECT pg_backend_pid(), '', '', '', (pg_last_wal_replay_lsn() - '0/0')::bigint,
       coalesce(extract(epoch FROM now() - pg_last_xact_replay_timestamp()) * 1e9, 0)::bigint, 0
WHERE pg_is_in_recovery()
UNION ALL
SELECT 0, '', '', l.slot_name::text, (l.restart_lsn - '0/0')::bigint, 0, 0 FROM pg_replication_slots l
WHERE l.slot_type = 'physical' AND NOT l.active AND l.restart_lsn IS NOT NULL AND NOT pg_is_in_recovery()`

func readStandbys(ctx context.Context, conn *pgx.Conn) ([]standby, error) {
	return pgcall.Collect(ctx, conn, func(row pgx.CollectableRow) (s standby, err error) {
		err = row.Scan(&s.pid, &s.name, &s.address, &s.slot, &s.replayed, (*int64)(&s.lag), &s.reply)
		return s, err
	}, standbysSQL)
}

// roll remembers the standbys' connections, since the server keeps no trace of one that had no slot.
type roll struct {
	log     *slog.Logger
	members []*member
}

type member struct {
	standby
	// joined is when the connection was first seen, and heard when its reply last changed.
	joined, heard time.Time
}

// call takes in who is there now, and fails if any standby is missing.
func (r *roll) call(present []standby, now time.Time) error {
	var missing []error
	here := map[*member]bool{}
	for _, s := range present {
		if s.pid == 0 {
			missing = append(missing, fmt.Errorf("the standby of replication slot %q is not connected; bring it back, "+
				"or if it is gone for good, run SELECT pg_drop_replication_slot('%[1]s')", s.slot))
		} else {
			here[r.note(s, now)] = true
		}
	}
	r.members = slices.DeleteFunc(r.members, func(m *member) bool {
		switch {
		case here[m]:
		case m.slot != "" || takeSuccessor(m, here):
			return true
		case now.Sub(m.heard) > longestAbsence:
			r.log.Warn("a standby has stayed away, and counts as removed", "standby", m.name, "address", m.address)
			return true
		default:
			missing = append(missing, fmt.Errorf("standby %q at %s has dropped off; bring it back, or if it is gone for good, "+
				"restart the governor, which otherwise waits for it until %s", m.name, m.address, m.heard.Add(longestAbsence).Format(time.RFC3339)))
		}
		return false
	})
	if len(here) == 0 {
		missing = append(missing, errNoStandby)
	}
	return errors.Join(missing...)
}

func (r *roll) note(s standby, now time.Time) *member {
	i := slices.IndexFunc(r.members, func(m *member) bool { return m.pid == s.pid })
	if i < 0 {
		i, r.members = len(r.members), append(r.members, &member{joined: now, heard: now})
	}
	m := r.members[i]
	if m.reply != s.reply {
		m.heard = now
	}
	m.standby = s
	return m
}

// takeSuccessor finds the connection with which a standby has come back. Names need not be unique and addresses change, so
// that is any of its name that began after it fell silent. After a cut in the network, the server lists both for a while.
func takeSuccessor(gone *member, here map[*member]bool) bool {
	for m := range here {
		if m.name == gone.name && m.joined.After(gone.heard) {
			m.joined = gone.joined // It stands for one standby only.
			return true
		}
	}
	return false
}
