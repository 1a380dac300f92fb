package govern

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
)

// lagMeter notes when the server reached each place in its log. The server's own replay_lag changes only when a standby
// reports, which an idle or paused one does every ten seconds, and keeps its last value after the standby has caught up.
type lagMeter struct {
	log *slog.Logger
	// marks are the places that some standby has yet to replay, the oldest first.
	marks     []mark
	backend   uint32
	noStandby bool
}

type mark struct {
	place   int64
	reached time.Time
}

const mostMarks = 4096

// On a standby, the server is itself one of those that replay. Backups and logical subscribers are not standbys.
const lagSQL = `
SELECT (CASE WHEN pg_is_in_recovery() THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) ELSE pg_current_wal_flush_lsn() END - '0/0')::bigint,
       (min(s.replayed) - '0/0')::bigint, coalesce(extract(epoch FROM max(s.lag)), 0)::float8, pg_has_role('pg_read_all_stats', 'USAGE')
FROM (SELECT r.replay_lsn, r.replay_lag FROM pg_stat_replication r
      WHERE NOT EXISTS (SELECT FROM pg_replication_slots l WHERE l.active_pid = r.pid AND l.slot_type = 'logical')
      UNION ALL
      SELECT pg_last_wal_replay_lsn(), now() - pg_last_xact_replay_timestamp() WHERE pg_is_in_recovery()) s (replayed, lag)
WHERE s.replayed IS NOT NULL`

func (m *lagMeter) read(ctx context.Context, conn *pgx.Conn) (float64, error) {
	var written int64
	var replayed *int64
	var reported float64
	var visible bool
	if err := conn.QueryRow(ctx, lagSQL).Scan(&written, &replayed, &reported, &visible); err != nil {
		return 0, err
	}
	if !visible {
		return 0, errors.New("the role no longer has pg_read_all_stats")
	}
	if replayed == nil && !m.noStandby {
		m.log.Warn("no standby is connected, so the replica lag counts as 0")
	}
	now, backend := time.Now(), conn.PgConn().PID()
	// A new session may be on another server. Until there are marks, only the server can say how old a backlog is.
	isFresh := backend != m.backend || m.noStandby
	if m.backend, m.noStandby = backend, replayed == nil; m.noStandby {
		return 0, nil
	}
	if isFresh {
		m.marks = []mark{{written, now.Add(-time.Duration(reported * float64(time.Second)))}}
	} else if len(m.marks) == 0 || written > m.marks[len(m.marks)-1].place {
		m.marks = append(m.marks, mark{written, now})
	}
	if m.marks = slices.DeleteFunc(m.marks, func(k mark) bool { return k.place <= *replayed }); len(m.marks) == 0 {
		return 0, nil
	}
	if len(m.marks) > mostMarks {
		// Each pair becomes one mark, which errs towards more lag.
		for i := range mostMarks / 2 {
			m.marks[i] = mark{m.marks[2*i+1].place, m.marks[2*i].reached}
		}
		m.marks = append(m.marks[:mostMarks/2], m.marks[mostMarks:]...)
	}
	return now.Sub(m.marks[0].reached).Seconds(), nil
}
