// Package yamlfile reads the YAML files that commands take, keeping their order and line numbers.
package yamlfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Read returns a file's one document, or nil if it is empty. kind names the file in errors, and tip is advice on its syntax.
func Read(file io.Reader, kind string, maxMebibytes int, tip string) (root *yaml.Node, err error) {
	text, err := io.ReadAll(io.LimitReader(file, int64(maxMebibytes)<<20+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxMebibytes<<20 {
		return nil, fmt.Errorf("a %s is at most %d MiB; make it shorter, or split it", kind, maxMebibytes)
	}
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, fmt.Errorf("%w (a %s is YAML in UTF-8, indented with spaces; %s)", err, kind, cmp.Or(pasted(text), tip))
		case IsNull(document.Content[0]):
		case root != nil:
			return nil, fmt.Errorf("line %d: a second %s; keep one to a file", document.Line, kind)
		default:
			root = document.Content[0]
			if err := refuseNUL(root); err != nil {
				return nil, err
			}
		}
	}
}

// pasted names what a copy from a web page or a chat has left in the text, since the parser's error does not.
func pasted(text []byte) string {
	number := 0
	for line := range bytes.Lines(text) {
		switch number++; {
		case bytes.HasPrefix(line, []byte("```")):
			return fmt.Sprintf("remove the ``` on line %d", number)
		case bytes.ContainsRune(line, '\u00a0'):
			return fmt.Sprintf("line %d has a no-break space, which YAML does not read as a space", number)
		}
	}
	return ""
}

// refuseNUL is needed because an escape can spell a NUL, and pgx drops one from a name that it quotes.
func refuseNUL(node *yaml.Node) error {
	text := node.Value
	if node.Tag == "!!binary" {
		Decode(node, &text)
	}
	if strings.Contains(text, "\x00") {
		return fmt.Errorf("line %d: PostgreSQL's text cannot hold a NUL; remove it, or use single quotes to keep a backslash", node.Line)
	}
	for _, child := range node.Content {
		if err := refuseNUL(child); err != nil {
			return err
		}
	}
	return nil
}

// IsNull reports whether a value was left empty.
func IsNull(value *yaml.Node) bool { return value.ShortTag() == "!!null" }

// Decode reads one value, or a list of them, and reports whether it could. It refuses a mapping by itself, since the
// library would first compare every pair of its keys.
func Decode[T any](value *yaml.Node, into *T) bool {
	if value = resolved(value); value.Kind == yaml.MappingNode ||
		slices.ContainsFunc(value.Content, func(element *yaml.Node) bool { return resolved(element).Kind != yaml.ScalarNode }) {
		return false
	}
	return value.Decode(into) == nil
}

func resolved(value *yaml.Node) *yaml.Node {
	if value.Kind == yaml.AliasNode {
		return value.Alias
	}
	return value
}
