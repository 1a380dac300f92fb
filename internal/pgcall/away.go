package pgcall

import (
	"errors"

	"github.com/jackc/pgx/v5/pgconn"
)

// IsAway says that a login failed for a reason that passes: the server cannot be reached, is starting or stopping, or is out of
// connections. Its other refusals last.
func IsAway(err error) bool {
	_, unconnected := errors.AsType[*pgconn.ConnectError](err)
	code := SQLState(err)
	return unconnected && (code == "" || code == "57P03" || code == "53300")
}
