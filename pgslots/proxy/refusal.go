package proxy

import (
	"fmt"

	"github.com/jackc/pgx/v5/pgproto3"
)

// SQLSTATEs that the proxy raises or looks for.
const (
	connectionFailure  = "08006"
	protocolViolation  = "08P01"
	notSupported       = "0A000"
	notAuthorized      = "28000"
	noSchema           = "3F000"
	notPermitted       = "42501"
	noFunction         = "42883"
	tooManyConnections = "53300"
	queueTimeout       = "55Q01"
	queueFull          = "55Q02"
	queryCanceled      = "57014"
	shuttingDown       = "57P01"
	cannotConnectNow   = "57P03"
	internalError      = "XX000"
)

// refusal is an error for the client.
type refusal struct {
	code, message, hint string
}

func refuse(code, hint, format string, args ...any) *refusal {
	return &refusal{code: code, message: "pgslots proxy: " + fmt.Sprintf(format, args...), hint: hint}
}

func (r *refusal) Error() string { return r.message }

func (r *refusal) report(severity string) *pgproto3.ErrorResponse {
	return &pgproto3.ErrorResponse{Severity: severity, SeverityUnlocalized: severity, Code: r.code, Message: r.message, Hint: r.hint}
}

// encode is for the proxy's own messages, which are far below the size at which encoding fails.
func encode(messages ...pgproto3.Message) (bytes []byte) {
	for _, message := range messages {
		bytes, _ = message.Encode(bytes)
	}
	return bytes
}
