package proxy

import (
	"bufio"
	"encoding/binary"
	"io"
	"math"
	"net"
	"sync"
	"sync/atomic"
)

const (
	headerSize = 5
	// bufferSize is the server's own.
	bufferSize = 8192
)

// The kinds of message that the proxy looks at. The two directions use the same letters.
const (
	bind         = 'B'
	closeObject  = 'C'
	copyData     = 'd'
	copyDone     = 'c'
	copyFail     = 'f'
	describe     = 'D'
	execute      = 'E'
	flush        = 'H'
	functionCall = 'F'
	parse        = 'P'
	password     = 'p'
	query        = 'Q'
	syncPoint    = 'S'
	terminate    = 'X'

	authentication   = 'R'
	backendKey       = 'K'
	bindComplete     = '2'
	closeComplete    = '3'
	commandComplete  = 'C'
	copyInResponse   = 'G'
	dataRow          = 'D'
	emptyQuery       = 'I'
	errorResponse    = 'E'
	negotiateVersion = 'v'
	noData           = 'n'
	notice           = 'N'
	notification     = 'A'
	parameterStatus  = 'S'
	parseComplete    = '1'
	portalSuspended  = 's'
	readyForQuery    = 'Z'
	rowDescription   = 'T'
)

type header struct {
	kind byte
	// size is that of the whole message, with this header.
	size int
}

// wire is one side of a session. One goroutine reads; anyone may write whole messages.
type wire struct {
	conn   net.Conn
	reader *bufio.Reader
	// taken is the start of a long message, which readBody has taken out of the reader.
	taken   []byte
	writing sync.Mutex
	writer  *bufio.Writer
	meter   *meter
	// torn says that a message was left half written, so that nothing may follow it.
	torn bool
	// corked keeps what is written in the buffer, as far as that has room.
	corked atomic.Bool
}

func newWire(conn net.Conn) *wire {
	m := &meter{Writer: conn}
	return &wire{conn: conn, reader: bufio.NewReaderSize(conn, bufferSize), writer: bufio.NewWriterSize(m, bufferSize), meter: m}
}

// peekHeader waits for the header that starts offset bytes into what is unread.
func (w *wire) peekHeader(offset int) (header, error) {
	bytes, err := w.reader.Peek(offset + headerSize)
	if err != nil {
		return header{}, err
	}
	length := binary.BigEndian.Uint32(bytes[offset+1:])
	if length < 4 || length >= math.MaxInt32 {
		return header{}, refuse(protocolViolation, "Connect with a PostgreSQL client.", "a message cannot have a length of %d", length)
	}
	return header{kind: bytes[offset], size: int(length) + 1}, nil
}

// peekBody waits for as much of the next message's body as the buffer holds. It is valid until the next read.
func (w *wire) peekBody(h header) (body []byte, whole bool, err error) {
	whole = h.size <= bufferSize
	bytes, err := w.reader.Peek(min(h.size, bufferSize))
	if err != nil {
		return nil, false, err
	}
	return bytes[headerSize:], whole, nil
}

// readBody is peekBody with room for most bytes. Memory grows only as they arrive.
func (w *wire) readBody(h header, most int) (body []byte, whole bool, err error) {
	if h.size <= bufferSize || most <= bufferSize {
		return w.peekBody(h)
	}
	size := min(h.size, most)
	if w.taken, err = io.ReadAll(io.LimitReader(w.reader, int64(size))); err == nil && len(w.taken) < size {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return nil, false, err
	}
	return w.taken[headerSize:], size == h.size, nil
}

// after gives what has arrived beyond the next message.
func (w *wire) after(h header) []byte {
	unread, _ := w.reader.Peek(w.reader.Buffered())
	return unread[min(h.size-len(w.taken), len(unread)):]
}

func (w *wire) hasMessage() bool {
	if w.reader.Buffered() < headerSize {
		return false
	}
	next, err := w.peekHeader(0)
	return err == nil && next.size <= w.reader.Buffered()
}

func (w *wire) skip(h header) error {
	_, err := w.reader.Discard(h.size - len(w.taken))
	w.taken = nil
	return err
}

// forward streams the next message. What it writes is flushed unless another whole message is ready to follow.
func (w *wire) forward(h header, to *wire) error {
	to.writing.Lock()
	defer to.writing.Unlock()
	to.torn = true
	left := h.size - len(w.taken)
	if _, err := to.writer.Write(w.taken); err != nil {
		return err
	}
	for w.taken = nil; left > 0; {
		if _, err := w.reader.Peek(1); err != nil {
			return err
		}
		chunk, _ := w.reader.Peek(min(left, w.reader.Buffered()))
		if _, err := to.writer.Write(chunk); err != nil {
			return err
		}
		_, _ = w.reader.Discard(len(chunk))
		left -= len(chunk)
	}
	to.torn = false
	if w.hasMessage() {
		return nil
	}
	return to.flush()
}

// send writes messages after those that were forwarded, and flushes. With none it only flushes.
func (w *wire) send(messages []byte) error { return w.write(messages, true) }

// queue leaves the flush to whoever writes next.
func (w *wire) queue(messages []byte) error { return w.write(messages, false) }

func (w *wire) write(messages []byte, flush bool) error {
	w.writing.Lock()
	defer w.writing.Unlock()
	if w.torn {
		return io.ErrClosedPipe
	}
	if _, err := w.writer.Write(messages); err != nil || !flush {
		return err
	}
	return w.flush()
}

func (w *wire) flush() error {
	if w.corked.Load() {
		return nil
	}
	return w.writer.Flush()
}

// uncork sends what has been kept back, and any more messages.
func (w *wire) uncork(messages []byte) error {
	w.writing.Lock()
	defer w.writing.Unlock()
	if w.corked.Store(false); !w.torn {
		_, _ = w.writer.Write(messages) // Flush gives the same error.
	}
	return w.writer.Flush()
}

func (w *wire) isBeingWritten() bool {
	if !w.writing.TryLock() {
		return true
	}
	w.writing.Unlock()
	return false
}
