package proxy

import (
	"bytes"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"net"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
)

const scramWithBinding = "SCRAM-SHA-256-PLUS"

// login is what the proxy learns as the client logs in to the server.
type login struct {
	challenged bool
	// cannotBind says that the server has offered channel binding, and that the client sees another certificate than the server's, or none.
	cannotBind bool
	cancelKey  string
}

var (
	errUnchallenged = refuse(notAuthorized, "Make pg_hba.conf ask the proxy's address for a password, or start the proxy with --allow-trust.",
		"the server asked for no password, and this client is on another host")
	errPeer = refuse(notAuthorized, "Make the local rule of pg_hba.conf ask for a password, or start the proxy with --allow-trust.",
		"the server asked for no password, perhaps because it takes this client for the user that the proxy runs as")
	errCannotBind = refuse(notAuthorized, "Connect with channel_binding=disable, or give the proxy the server's own certificate.",
		"SCRAM channel binding cannot cross two TLS connections with different certificates")
	errWouldBind = refuse(notAuthorized, "Turn the client's channel binding off (in Npgsql, Channel Binding=Disable), or give the proxy the server's own certificate.",
		"this client would use SCRAM channel binding, so the server, which offers it to the proxy, would take the login for an attack")
)

// watchLogin looks at the server's next message, and reports whether it has dealt with it.
func (s *session) watchLogin(h header) (taken bool, err error) {
	body, _, err := s.server.peekBody(h)
	if err != nil {
		return false, err
	}
	switch {
	case h.kind == authentication && len(body) >= 4:
		return s.watchChallenge(h, body)
	case h.kind == backendKey:
		s.mu.Lock()
		s.login.cancelKey = string(body)
		s.mu.Unlock()
		s.proxy.register(string(body), s)
	case h.kind == readyForQuery:
		if err = errors.Join(s.client.conn.SetDeadline(time.Time{}), s.server.conn.SetDeadline(time.Time{})); err != nil {
			return false, err
		}
		if !s.hello.replication {
			return true, s.startSurvey(h)
		}
		s.proxy.logOnce("replication connections pass unqueued", "")
	}
	return false, err
}

func (s *session) watchChallenge(h header, body []byte) (taken bool, err error) {
	var offer pgproto3.AuthenticationSASL
	offersBinding := offer.Decode(body) == nil && slices.Contains(offer.AuthMechanisms, scramWithBinding)
	s.mu.Lock()
	s.login.challenged = s.login.challenged || binary.BigEndian.Uint32(body) != pgproto3.AuthTypeOk
	s.login.cannotBind = offersBinding && (!s.hello.encrypted || !s.sharesCertificate())
	challenged := s.login.challenged
	s.mu.Unlock()

	switch {
	case !challenged && !s.proxy.AllowTrust && !isLocal(s.client.conn.RemoteAddr()):
		return false, errUnchallenged
	case !challenged && !s.proxy.AllowTrust && s.proxy.upstream.Load().vouchesFor(s.hello.role):
		return false, errPeer
	case offersBinding && !s.hello.encrypted:
		// libpq takes that offer on a connection in the clear for an attack.
		offer.AuthMechanisms = slices.DeleteFunc(offer.AuthMechanisms, func(name string) bool { return name == scramWithBinding })
		if err := s.client.send(encode(&offer)); err != nil {
			return false, err
		}
		return true, s.server.skip(h)
	}
	return false, nil
}

func (s *session) sharesCertificate() bool {
	conn, encrypted := s.server.conn.(*tls.Conn)
	return encrypted && bytes.Equal(conn.ConnectionState().PeerCertificates[0].Raw, s.hello.certificate.Certificate[0])
}

func isLocal(address net.Addr) bool {
	tcp, isTCP := address.(*net.TCPAddr)
	return isTCP && tcp.IP.IsLoopback() || address.Network() == "unix"
}

// checkPassword explains a choice of channel binding that the server would only call a failed check.
func (s *session) checkPassword(h header) error {
	s.mu.Lock()
	cannotBind := s.login.cannotBind
	s.mu.Unlock()
	if !cannotBind {
		return nil
	}
	body, _, err := s.client.peekBody(h)
	if bytes.HasPrefix(body, []byte(scramWithBinding)) {
		return errCannotBind
	}
	// The flag y says that the client could bind, and believes that the server cannot.
	var response pgproto3.SASLInitialResponse
	if bytes.HasPrefix(body, []byte("SCRAM")) && response.Decode(body) == nil && bytes.HasPrefix(response.Data, []byte("y,")) {
		return errWouldBind
	}
	return err
}
