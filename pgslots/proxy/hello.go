package proxy

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"regexp"
	"strings"
	"time"
)

const (
	cancelRequestCode = 80877102
	sslRequestCode    = 80877103
	gssRequestCode    = 80877104
	// maxStartupPacket is the server's own limit.
	maxStartupPacket = 10000
	// tlsHandshake starts a client that skips the request for TLS. As part of a length it would be far too long.
	tlsHandshake = 0x16
)

// The server takes any prefix of a boolean.
var replicationOn = regexp.MustCompile(`^(database$|(?i:t|y|on|1))`)

// hello is what a client says before it logs in.
type hello struct {
	// socket is what lies under conn.
	socket    net.Conn
	conn      net.Conn
	deadline  time.Time
	encrypted bool
	// certificate is the one that the client has seen.
	certificate *tls.Certificate
	// cancelKey is set for a cancel request, and the rest for a start-up packet.
	cancelKey      string
	packet         []byte
	role, database string
	// options are the settings that it starts with.
	options     string
	replication bool
}

func (h *hello) account() account { return account{h.database, h.role} }

var errLoginTimeout = refuse(protocolViolation, "Log in sooner, or raise --login-timeout.", "the client did not finish logging in")

// read takes no byte beyond each packet, so that nothing sent in the clear can pass for part of the encrypted stream.
func (h *hello) read(ctx context.Context, certificate *tls.Certificate) (err error) {
	defer func() {
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = errLoginTimeout
		}
	}()
	if err := h.conn.SetDeadline(h.deadline); err != nil {
		return err
	}
	asked := map[uint32]bool{}
	for {
		packet := make([]byte, 4)
		if _, err := io.ReadFull(h.conn, packet); err != nil {
			return err
		}
		if packet[0] == tlsHandshake && certificate != nil && !h.encrypted {
			if err := h.startTLS(ctx, certificate, packet); err != nil {
				return err
			}
			continue
		}
		if bytes.HasPrefix(terminateMessage, packet) {
			_, _ = io.ReadFull(h.conn, packet[:1])
			return errEnded
		}
		length := binary.BigEndian.Uint32(packet)
		if length < 8 || length > maxStartupPacket {
			return refuse(protocolViolation, "Connect with a PostgreSQL client.", "a start-up packet has 8 to %d bytes, not %d", maxStartupPacket, length)
		}
		packet = append(packet, make([]byte, length-4)...)
		if _, err := io.ReadFull(h.conn, packet[4:]); err != nil {
			return err
		}

		switch code := binary.BigEndian.Uint32(packet[4:]); {
		case code == cancelRequestCode && length >= 16:
			h.cancelKey = string(packet[8:])
			return nil
		case (code == sslRequestCode || code == gssRequestCode) && !asked[code] && !h.encrypted:
			asked[code] = true
			if err := h.answerEncryptionRequest(ctx, code, certificate); err != nil {
				return err
			}
		case code>>16 == 3:
			// The server negotiates the minor version, with the client itself.
			return h.parse(packet)
		default:
			return refuse(notSupported, "Connect with a client of protocol 3.", "unsupported protocol %d.%d", code>>16, code&0xffff)
		}
	}
}

func (h *hello) answerEncryptionRequest(ctx context.Context, code uint32, certificate *tls.Certificate) error {
	if code != sslRequestCode || certificate == nil {
		_, err := h.conn.Write([]byte{'N'})
		return err
	}
	if _, err := h.conn.Write([]byte{'S'}); err != nil {
		return err
	}
	return h.startTLS(ctx, certificate, nil)
}

// rewound is a connection whose first bytes have been put back.
type rewound struct {
	net.Conn
	reader io.Reader
}

func (r rewound) Read(p []byte) (int, error) { return r.reader.Read(p) }

func (h *hello) startTLS(ctx context.Context, certificate *tls.Certificate, alreadyRead []byte) error {
	conn := tls.Server(rewound{h.conn, io.MultiReader(bytes.NewReader(alreadyRead), h.conn)}, &tls.Config{
		Certificates: []tls.Certificate{*certificate}, NextProtos: []string{"postgresql"}, MinVersion: tls.VersionTLS12,
	})
	h.conn, h.encrypted, h.certificate = conn, true, certificate
	return conn.HandshakeContext(ctx)
}

func (h *hello) parse(packet []byte) error {
	pairs, terminated := strings.CutSuffix(string(packet[8:]), "\x00\x00")
	fields := strings.Split(pairs, "\x00")
	if !terminated || len(fields)%2 != 0 {
		return refuse(protocolViolation, "Connect with a PostgreSQL client.", "the start-up packet is not a list of names and values")
	}
	parameters := map[string]string{}
	for i := 0; i < len(fields); i += 2 {
		parameters[fields[i]] = fields[i+1]
	}
	// The server cuts names to this length, so that longer ones are no new names.
	h.packet, h.role, h.database = packet, clipName(parameters["user"]), clipName(cmp.Or(parameters["database"], parameters["user"]))
	h.options = parameters["options"]
	h.replication = replicationOn.MatchString(parameters["replication"])
	return nil
}
