package harness

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"sync"
)

// Gateway stands between clients and a server, and gives each login a backend of its own. The zero one is like NAT.
type Gateway struct {
	// HidesPID makes up the process id that a login names, as Neon's endpoint does.
	HidesPID bool
	// KeepsBackends lets a backend outlive its client, as a pooler does that has a pool for each set of login parameters.
	KeepsBackends bool
}

// Before starts the gateway in front of dsn, and returns the connection string that goes through it.
func (g Gateway) Before(t T, dsn string) string {
	t.Helper()
	ctx, stop := context.WithCancel(context.Background())
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	Check(t, err)
	upstream := Address(t, dsn)
	var running sync.WaitGroup
	t.Cleanup(func() {
		stop()
		_ = listener.Close()
		running.Wait()
	})
	running.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			server, err := new(net.Dialer).DialContext(ctx, "tcp", upstream)
			if err != nil {
				_ = client.Close()
				continue
			}
			context.AfterFunc(ctx, func() { _, _ = client.Close(), server.Close() })
			running.Go(func() { g.toServer(client, server) })
			running.Go(func() { g.toClient(server, client) })
		}
	})
	return Via(t, listener.Addr().String(), dsn)
}

func (g Gateway) toServer(client, server net.Conn) {
	const cancelRequest, tlsRequest = 80877102, 80877103
	message := readMessage(client, 0)
	if message != nil && binary.BigEndian.Uint32(message[4:]) == tlsRequest {
		_, _ = client.Write([]byte("N"))
		message = readMessage(client, 0)
	}
	if message != nil && binary.BigEndian.Uint32(message[4:]) == cancelRequest {
		g.swapPID(message[8:])
	}
	for ; message != nil && message[0] != 'X'; message = readMessage(client, 1) {
		_, _ = server.Write(message)
	}
	if !g.KeepsBackends {
		_ = server.Close()
	}
}

func (g Gateway) toClient(server, client net.Conn) {
	for message := readMessage(server, 1); message != nil; message = readMessage(server, 1) {
		if message[0] == 'K' {
			g.swapPID(message[5:])
		}
		_, _ = client.Write(message)
	}
	_ = client.Close()
}

// swapPID turns a true process id into a made-up one, and back.
func (g Gateway) swapPID(pid []byte) {
	if g.HidesPID {
		pid[0] ^= 0x40
	}
}

// readMessage takes the number of bytes in front of the length. It returns nil at the end.
func readMessage(from io.Reader, kind int) []byte {
	message := make([]byte, kind+4)
	if _, err := io.ReadFull(from, message); err != nil {
		return nil
	}
	message = append(message, make([]byte, binary.BigEndian.Uint32(message[kind:])-4)...)
	if _, err := io.ReadFull(from, message[kind+4:]); err != nil {
		return nil
	}
	return message
}
