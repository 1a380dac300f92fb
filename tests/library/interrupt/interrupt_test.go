package interrupt_test

import (
	"context"
	"errors"
	"net"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/interrupt"
)

func TestMain(m *testing.M) { h.Main(m) }

func TestAConnectionWhoseCancelIsStillOnItsWayIsNotUsedAgain(t *testing.T) {
	config := h.Config(t, h.NewDB(t).DSN)
	sent, dial := make(chan struct{}), config.DialFunc
	var conn *pgconn.PgConn
	config.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		if conn == nil {
			return dial(ctx, network, address)
		}
		close(sent)
		stalled, _ := net.Pipe()
		return stalled, nil
	}
	conn, err := pgconn.ConnectConfig(t.Context(), &config.Config)
	h.Check(t, err)

	ctx, cancel := context.WithCancel(t.Context())
	err = interrupt.Gently(ctx, conn, func(context.Context) error {
		cancel()
		<-sent
		return nil
	})
	h.Equal(t, "cancelled", errors.Is(err, context.Canceled), true)
	h.Equal(t, "closed", conn.IsClosed(), true)
}
