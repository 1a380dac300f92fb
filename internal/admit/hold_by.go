package admit

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
)

// NewHoldBy is NewHold for locks that take gets by itself: for the session if it is told so, and otherwise for the
// transaction that ask keeps open. Only closing the connection gives them up, also after an error.
func NewHoldBy(ctx context.Context, conn *pgx.Conn, take func(ask Asker, forSession bool) error) (*Hold, error) {
	direct, err := IsDirect(ctx, conn)
	if err != nil {
		return nil, err
	}
	ask, lease := InNewTransaction(conn, BeginPlain), outlastSQL
	if direct {
		ask, lease = InOwnTransactions(conn), fmt.Sprintf("SET idle_session_timeout = %d", holdLease.Milliseconds())
	}
	// The heartbeat shows that setting, which must therefore exist.
	if _, err := ask(ctx, []string{lease}, "pg_catalog.set_config('pgslots.admission', '', true)"); err != nil {
		return nil, err
	}
	if err := take(ask, direct); err != nil {
		return nil, err
	}
	h := &Hold{conn: conn, ask: ask}
	h.identity, err = h.identify(ctx)
	return h, err
}
