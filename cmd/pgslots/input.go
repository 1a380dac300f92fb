package main

import (
	"context"
	"io"
	"os"
)

// readFile parses a file, or standard input for "-". It gives way to Ctrl-C, which does not end a read from a terminal
// or a pipe.
func readFile[T any](ctx context.Context, path string, parse func(io.Reader) (*T, error)) (*T, error) {
	var parsed *T
	done := make(chan error, 1)
	go func() {
		file, err := os.Stdin, error(nil)
		if path != "-" {
			file, err = os.Open(path) //nolint:gosec // the user names the file
		}
		if err == nil {
			parsed, err = parse(file)
			_ = file.Close()
		}
		done <- err
	}()
	select {
	case err := <-done:
		return parsed, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
