package govern

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
)

// lagMeter notes when the server reached each place in its log. The server's own replay_lag changes only when a standby
// reports, which an idle or paused one does every ten seconds, and keeps its last value after the standby has caught up.
type lagMeter struct {
	// server changes with a failover, after which nothing that was noted holds.
	server string
	roll   roll
	// marks are the places that some standby has yet to replay, the oldest first.
	marks []mark
	// backend is the session that placed the last mark.
	backend uint32
	// pending is a place up to which all records are whole once the log has been flushed beyond it.
	pending int64
}

type mark struct {
	place   int64
	reached time.Time
}

const (
	mostMarks = 4096
	// longestPageHeader may lie between the end of a record and the place where the next is inserted.
	longestPageHeader = 40
)

// logState is how far the server's log has got. On a standby, what it has received counts as flushed and inserted.
type logState struct {
	server            string
	flushed, inserted int64
	pageSize          int64
	// cutOff says that the server is a standby that has lost its stream.
	cutOff, visible bool
}

const logSQL = `
SELECT CASE WHEN standby THEN extract(epoch FROM pg_postmaster_start_time())::text ELSE left(pg_walfile_name(flushed), 8) END,
       (flushed - '0/0')::bigint, (CASE WHEN standby THEN flushed ELSE pg_current_wal_insert_lsn() END - '0/0')::bigint,
       current_setting('wal_block_size')::bigint,
       standby AND pg_last_wal_receive_lsn() IS NOT NULL AND NOT EXISTS (SELECT FROM pg_stat_wal_receiver WHERE status = 'streaming'),
       pg_has_role('pg_read_all_stats', 'USAGE')
FROM pg_is_in_recovery() standby, LATERAL (
    SELECT CASE WHEN standby THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) ELSE pg_current_wal_flush_lsn() END AS flushed OFFSET 0) f`

func (m *lagMeter) read(ctx context.Context, conn *pgx.Conn) (float64, error) {
	var log logState
	if err := conn.QueryRow(ctx, logSQL).Scan(&log.server, &log.flushed, &log.inserted, &log.pageSize, &log.cutOff, &log.visible); err != nil {
		return 0, err
	}
	now := time.Now()
	switch {
	case !log.visible:
		return 0, errors.New("the role no longer has pg_read_all_stats")
	case log.cutOff:
		return 0, errors.New("this standby does not stream from its primary, so its lag is unknown; mend its replication, or govern without the replica lag")
	case log.server != m.server:
		*m = lagMeter{server: log.server, roll: roll{log: m.roll.log}, pending: log.inserted}
	}
	standbys, err := readStandbys(ctx, conn)
	if err != nil {
		return 0, err
	}
	replayed, reported := int64(math.MaxInt64), time.Duration(0)
	for _, s := range standbys {
		replayed, reported = min(replayed, s.replayed), max(reported, s.lag)
	}
	if place, found := m.replayable(log); found && m.backend != conn.PgConn().PID() {
		// Until there are marks, only the server can say how old a backlog is.
		m.backend, m.marks = conn.PgConn().PID(), []mark{{place, now.Add(-reported)}}
	} else if found {
		m.note(mark{place, now})
	}
	// The marks stay while a standby is away, to tell how far behind it is when it is back.
	if err := m.roll.call(standbys, now); err != nil {
		return 0, err
	}
	if m.marks = slices.DeleteFunc(m.marks, func(k mark) bool { return k.place <= replayed }); len(m.marks) == 0 {
		return 0, nil
	}
	return now.Sub(m.marks[0].reached).Seconds(), nil
}

// replayable gives a place that a standby can reach with what has been flushed. The WAL writer flushes whole pages, and so
// may stop in the middle of a record, which nobody can replay until something else flushes the rest.
func (m *lagMeter) replayable(log logState) (place int64, found bool) {
	switch {
	case log.flushed%log.pageSize != 0:
		place = log.flushed
	case log.flushed > m.pending:
		place = m.pending - longestPageHeader
	default:
		return 0, false
	}
	m.pending = log.inserted
	return place, true
}

func (m *lagMeter) note(latest mark) {
	if len(m.marks) == 0 || latest.place > m.marks[len(m.marks)-1].place {
		m.marks = append(m.marks, latest)
	}
	if len(m.marks) > mostMarks {
		// Each pair becomes one mark, which errs towards more lag.
		for i := range mostMarks / 2 {
			m.marks[i] = mark{m.marks[2*i+1].place, m.marks[2*i].reached}
		}
		m.marks = append(m.marks[:mostMarks/2], m.marks[mostMarks:]...)
	}
}
