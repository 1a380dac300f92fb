package govern

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
)

// Aurora's readers share the writer's storage, and are in no view of PostgreSQL's.
const auroraLagSQL = "SELECT max(replica_lag_in_msec)::float8 / 1000 FROM aurora_replica_status() WHERE session_id <> 'MASTER_SESSION_ID'"

var errNoLag = errors.New("this server does not tell its replicas' lag; write a signal for it with what the host provides")

// isUnsupported knows how hosts turn a function down: as not supported, as needing another wal_level, or by leaving it out.
func isUnsupported(err error) bool {
	return slices.Contains([]string{"0A000", "55000", "42883"}, pgcall.SQLState(err))
}

// lagReader turns to Aurora's function once the server has refused PostgreSQL's. The catalog need not list that function.
func lagReader(meter *lagMeter) func(context.Context, *pgx.Conn) (float64, error) {
	var refusal error
	return func(ctx context.Context, conn *pgx.Conn) (float64, error) {
		if refusal == nil {
			lag, err := meter.read(ctx, conn)
			if !isUnsupported(err) {
				return lag, err
			}
			refusal = err
			if err := leaveTransaction(ctx, conn); err != nil {
				return 0, err
			}
		}
		var lag *float64
		switch err := conn.QueryRow(ctx, auroraLagSQL).Scan(&lag); {
		case isUnsupported(err):
			err, refusal = fmt.Errorf("%w: %w", errNoLag, refusal), nil
			return 0, err
		case err != nil:
			return 0, err
		case lag == nil:
			return 0, errNoStandby
		}
		return *lag, nil
	}
}
