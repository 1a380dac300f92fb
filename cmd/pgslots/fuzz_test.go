package main

import (
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
)

// FuzzLines compares the messages with a plain split, however the input is encoded and cut into reads.
func FuzzLines(f *testing.F) {
	for _, text := range []string{"a\nb\n", "a\r\n\r\n \t\n é \r", "1234\r\n12345", "a\x00", "a\n\xff\n", "a\rb", "a\n\xffbc"} {
		f.Add(text, uint8(3))
	}
	f.Fuzz(func(t *testing.T, text string, room uint8) {
		maxBytes := 1 + int(room)
		var want []string
		valid := utf8.ValidString(text) && !strings.Contains(text, "\x00")
		for line := range strings.SplitSeq(text, "\n") {
			line = strings.TrimSuffix(line, "\r")
			if valid = valid && len(line) <= maxBytes; strings.TrimSpace(line) != "" {
				want = append(want, line)
			}
		}
		inputs := map[string]io.Reader{"marked": strings.NewReader("\ufeff" + text)}
		if !slices.ContainsFunc([]string{"\ufeff", "\xff\xfe", "\xfe\xff"}, func(mark string) bool { return strings.HasPrefix(text, mark) }) {
			inputs["plain"], inputs["byte by byte"] = strings.NewReader(text), iotest.OneByteReader(strings.NewReader(text))
		}
		if utf8.ValidString(text) {
			wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
			inputs["UTF-16"] = strings.NewReader(wide)
		}
		for name, input := range inputs {
			var got []string
			err := eachLine(input, maxBytes, func(line string) error { got = append(got, line); return nil })
			if (err == nil) != valid || valid && !slices.Equal(got, want) {
				t.Errorf("%s: got %q and %v, want %q if valid, which is %t", name, got, err, want, valid)
			}
		}
	})
}
