package main

import (
	"io"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"

	"github.com/pgslots/pgslots/internal/ops/policy"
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

// FuzzServe checks that a file is either refused with its line, or gives parts that a SIGHUP with the same file leaves alone.
func FuzzServe(f *testing.F) {
	for _, parts := range []string{
		"{proxy: {listen: '127.0.0.1:6433', turn: 10ms, only_work: false}, monitor: {keep: 7d, max_bytes: 64MiB}, guard: {after: 1s}}",
		"\n  guard:\n  govern:\n    app: {latency: 10ms, floor: 1, probe: [SELECT 1, SELECT 2], signal: SELECT 1, below: 2}",
		"&a {Govern: {'a b': {from_proxy: true}, c: *a}, monitor: {<<: {listen: [a, b]}}}",
	} {
		f.Add(parts)
	}
	f.Fuzz(func(t *testing.T, parts string) {
		text := "roles: {app: {active_limit: 4}}\nserve: " + parts
		file, err := readPolicy(strings.NewReader(text))
		if err != nil {
			if _, beforeSection := policy.Read(strings.NewReader(text)); beforeSection == nil && !strings.HasPrefix(err.Error(), "line ") {
				t.Errorf("no line in %q", err)
			}
			return
		}
		again, err := readPolicy(strings.NewReader("\ufeff" + text))
		if err != nil {
			t.Fatalf("with a byte order mark: %v", err)
		}
		if !maps.EqualFunc(file.sections, again.sections, func(a, b *section) bool { return a.sameAs(b) }) {
			t.Errorf("the parts differ: %v and %v", file.sections, again.sections)
		}
	})
}
