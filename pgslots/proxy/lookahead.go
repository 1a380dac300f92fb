package proxy

import (
	"bufio"
	"bytes"
	"errors"
)

// maxRemembered bounds the prepared statements whose intent is kept. One beyond it counts as work.
const maxRemembered = 256

// statements are a session's prepared statements, by name, apart from those that simply work.
type statements map[string]intent

func cutString(body []byte) (text, rest []byte) {
	text, rest, _ = bytes.Cut(body, []byte{0})
	return text, rest
}

// note takes in a Parse or a Close.
func (known statements) note(kind byte, body []byte) {
	if kind == closeObject {
		if name, isStatement := bytes.CutPrefix(body, []byte{'S'}); isStatement {
			delete(known, string(bytes.TrimSuffix(name, []byte{0})))
		}
		return
	}
	name, rest := cutString(body)
	text, _, whole := bytes.Cut(rest, []byte{0})
	delete(known, string(name))
	if does := classify(text, whole); does != works && len(known) < maxRemembered && len(name) < 256 {
		known[string(name)] = does
	}
}

// lookAhead tells what the client's unread messages do, up to their Sync. It waits only for messages without which
// the client can expect no answer. What does not fit the buffer counts as work.
func (known statements) lookAhead(client *wire) (intent, error) {
	sofar, flushed := exempt, false
	more := func() intent {
		if sofar == ends {
			return endsAndGoesOn
		}
		return works
	}
	for offset := 0; !flushed || offset < client.reader.Buffered(); {
		h, err := client.peekHeader(offset)
		if errors.Is(err, bufio.ErrBufferFull) {
			break
		} else if err != nil {
			return works, err
		}
		body, whole, err := client.peekBody(offset, h)
		if err != nil {
			return works, err
		}
		switch h.kind {
		case syncPoint:
			return sofar, nil
		case query:
			if offset > 0 {
				return more(), nil
			}
			text, _ := cutString(body)
			return classify(text, whole), nil
		case parse, closeObject:
			known.note(h.kind, body)
		case bind:
			_, rest := cutString(body)
			name, _ := cutString(rest)
			switch does := known[string(name)]; {
			case sofar == ends:
				return endsAndGoesOn, nil
			case does != exempt && does != ends:
				return does, nil
			default:
				sofar = does
			}
		case flush:
			flushed = true
		case describe, execute:
		default:
			return more(), nil
		}
		if offset += h.size; !whole {
			break
		}
	}
	return more(), nil
}
