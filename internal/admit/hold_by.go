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
	if _, err := ask(ctx, []string{lease}, "true"); err != nil {
		return nil, err
	}
	if err := take(ask, direct); err != nil {
		return nil, err
	}
	// SHOW takes no snapshot. A concurrent index build that saw one would wait for the whole of an open transaction.
	h := &Hold{conn: conn, ask: func(ctx context.Context, _ []string, _ string) (string, error) {
		return send(ctx, conn, "SHOW server_version_num")
	}}
	h.identity, err = h.ask(ctx, nil, "")
	return h, err
}
