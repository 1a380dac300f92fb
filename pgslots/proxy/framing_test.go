package proxy

import (
	"bytes"
	"encoding/binary"
	"io"
	"math"
	"net"
	"testing"
	"testing/iotest"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
	"golang.org/x/sync/semaphore"

	"github.com/pgslots/pgslots/pgslots/proxy/internal/triage"
)

// tape is a connection that plays bytes and records what is written.
type tape struct {
	net.Conn
	input  io.Reader
	output bytes.Buffer
}

func (t *tape) Read(p []byte) (int, error)  { return t.input.Read(p) }
func (t *tape) Write(p []byte) (int, error) { return t.output.Write(p) }
func (*tape) SetDeadline(time.Time) error   { return nil }

// FuzzFraming relays any bytes, arriving in pieces: every whole message comes out unchanged, and nothing that was not sent.
func FuzzFraming(f *testing.F) {
	f.Add(encode(&pgproto3.Query{String: "BEGIN"}, &pgproto3.Terminate{}), 0)
	f.Add(encode(&pgproto3.Parse{Query: "ROLLBACK"}, &pgproto3.Bind{}, &pgproto3.Execute{}, &pgproto3.Flush{}, &pgproto3.Sync{}), bufferSize-8)
	f.Add([]byte{'P', 0, 0, 0, 4, 'B', 0, 0, 0, 4, 'Q', 255, 255, 255, 255}, 3*bufferSize)
	f.Fuzz(func(t *testing.T, input []byte, padding int) {
		input = append(encode(&pgproto3.Close{ObjectType: 'P', Name: string(make([]byte, max(padding, 0)%(4*bufferSize)))}), input...)
		whole := 0
		for len(input)-whole >= headerSize {
			length := int(binary.BigEndian.Uint32(input[whole+1:]))
			if length < 4 || whole+1+length > len(input) {
				break
			}
			whole += 1 + length
		}

		sink := new(tape)
		p := &proxy{longStatements: semaphore.NewWeighted(math.MaxInt64), triage: triage.New()}
		s := newSession(p, &hello{conn: &tape{input: iotest.HalfReader(bytes.NewReader(input))}}, newWire(sink))
		_ = relay(s.client, func(h header) error {
			r, err := s.read(h)
			if err != nil {
				_ = s.server.send(nil)
				return err
			}
			s.sent(&r)
			return s.client.forward(h, s.server)
		})
		if output := sink.output.Bytes(); len(output) < whole || !bytes.HasPrefix(input, output) {
			t.Fatalf("%d bytes of whole messages went in, and out came %q", whole, output)
		}
	})
}

// FuzzHello checks that a start-up packet that is accepted is passed on as it came, with nothing read beyond it.
func FuzzHello(f *testing.F) {
	startup := &pgproto3.StartupMessage{ProtocolVersion: 3<<16 + 2, Parameters: map[string]string{"user": "u"}}
	f.Add(encode(&pgproto3.GSSEncRequest{}, &pgproto3.SSLRequest{}, startup, &pgproto3.Sync{}))
	f.Add(encode(&pgproto3.CancelRequest{ProcessID: 1, SecretKey: make([]byte, 32)}))
	f.Fuzz(func(t *testing.T, input []byte) {
		reader := bytes.NewReader(input)
		h := &hello{conn: &tape{input: reader}}
		if h.read(t.Context(), nil) != nil {
			return
		}
		read := input[:len(input)-reader.Len()]
		if (h.packet == nil) == (h.cancelKey == "") || !bytes.HasSuffix(read, append(h.packet, h.cancelKey...)) || len(read) > maxStartupPacket+16 {
			t.Fatalf("read %q as %+v", read, h)
		}
	})
}
