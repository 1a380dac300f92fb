package proxy

import (
	"bytes"
	"regexp"
)

// intent is as much as the proxy needs to know of a statement.
type intent int

const (
	works intent = iota
	// exempt statements pass with no slot: they do nothing, would drop the slot, or wait for the waiters' snapshots.
	exempt
	begins
	// ends is a COMMIT or ROLLBACK and nothing else.
	ends
	endsAndGoesOn
)

// These match an outline.
var (
	beginning    = regexp.MustCompile(`^(begin|start) `)
	ending       = regexp.MustCompile(`^(commit|end|rollback|abort) ((work|transaction) )?((; )*\$$)?`)
	doingNothing = regexp.MustCompile(`^(discard all (; )*)?\$$`)
	// The server refuses all but the last form unless they stand alone.
	concurrent = regexp.MustCompile(`^((create (unique )?|drop )index concurrently |reindex (\( [^)]*\) )?\w+ concurrently |` +
		`reindex \( ([^)]*, )?concurrently ((true|on|1) )?[,)]|` +
		`alter table [^;]* detach partition [^;]* (concurrently|finalize) (; )*\$$)`)
)

const maxOutline = 512

// classify reads the start of a statement; whole says that this is all of it.
func classify(text []byte, whole bool) intent {
	words := outline(text, whole)
	switch end := ending.Find(words); {
	case beginning.Match(words):
		return begins
	case bytes.HasSuffix(end, []byte("$")):
		return ends
	case end != nil:
		return endsAndGoesOn
	case doingNothing.Match(words) || concurrent.Match(words):
		return exempt
	}
	return works
}

// outline gives the first tokens in lower case, each followed by a space, with no comments, and ? for a quoted name.
// A $ marks the end of the text. It gives up at a string, and at once on the commonest statements.
func outline(text []byte, whole bool) (words []byte) {
	for len(text) > 0 && len(words) < maxOutline {
		length := 1
		switch c := text[0]; {
		case c <= ' ' || c == ';' && len(words) == 0:
		case bytes.HasPrefix(text, []byte("--")):
			if length = bytes.IndexAny(text, "\r\n"); length < 0 {
				length = len(text)
			}
		case bytes.HasPrefix(text, []byte("/*")):
			length = commentLength(text)
		case c == '"':
			length = 2 + bytes.IndexByte(text[1:], '"')
			words = append(words, "? "...)
		case c == '\'' || c == '$':
			return words
		default:
			for isWordByte(c) && length < len(text) && isWordByte(text[length]) {
				length++
			}
			if words = append(append(words, bytes.ToLower(text[:length])...), ' '); isCommon(words) {
				return words
			}
		}
		text = text[length:]
	}
	if whole && len(text) == 0 {
		words = append(words, '$')
	}
	return words
}

func isCommon(words []byte) bool {
	switch string(words) {
	case "select ", "insert ", "update ", "delete ", "with ", "begin ":
		return true
	}
	return false
}

func isWordByte(c byte) bool {
	return c >= 0x80 || c == '_' || c == '$' || '0' <= c && c <= '9' || 'a' <= c|0x20 && c|0x20 <= 'z'
}

// commentLength counts a comment that may nest.
func commentLength(text []byte) int {
	depth := 0
	for i := 0; i+1 < len(text); i++ {
		switch string(text[i : i+2]) {
		case "/*":
			depth, i = depth+1, i+1
		case "*/":
			if depth, i = depth-1, i+1; depth == 0 {
				return i + 1
			}
		}
	}
	return len(text)
}
