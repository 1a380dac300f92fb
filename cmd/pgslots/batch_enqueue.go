package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"unicode/utf8"

	"github.com/dustin/go-humanize/english"
	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/pgslots/pgslots/pgslots/batch"
)

const (
	longestLine     = 256 << 20
	bytesPerEnqueue = 1 << 20
)

func batchEnqueueCommand() *cli.Command {
	return &cli.Command{
		Name: "enqueue", ArgsUsage: "DESTINATION", Usage: "enqueue each line of standard input as a message",
		Description: "All the lines go in one transaction, so after an error none has been enqueued. Blank lines are skipped.\n\n" +
			"Example:\n  pgslots batch enqueue events < events.jsonl",
		Flags: []cli.Flag{&cli.Int32Flag{Name: "priority", Usage: "the messages' priority, a `number`; higher is more urgent"}},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			destinations, err := batch.Destinations(ctx, conn)
			if err != nil {
				return err
			}
			i := slices.IndexFunc(destinations, func(d batch.Destination) bool { return d.Name == argument(cmd, 0) })
			if i < 0 {
				return fmt.Errorf("destination %q does not exist; create it with \"pgslots batch set\"", argument(cmd, 0))
			}
			var count int
			if err := pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) (err error) {
				count, err = enqueueLines(ctx, tx, destinations[i], int(cmd.Int32("priority")))
				return err
			}); err != nil {
				return fmt.Errorf("nothing was enqueued: %w", err)
			}
			fmt.Printf("Enqueued %s.\n", english.Plural(count, "message", ""))
			return nil
		}),
	}
}

func enqueueLines(ctx context.Context, tx pgx.Tx, destination batch.Destination, priority int) (count int, err error) {
	lines := bufio.NewScanner(transform.NewReader(interruptibleInput(ctx), unicode.BOMOverride(transform.Nop)))
	maxBytes := int(min(destination.MaxBytes, longestLine))
	lines.Buffer(nil, maxBytes+len("\r\n"))
	var pending []string
	pendingBytes, number := 0, 1
	flush := func() error {
		err := batch.EnqueueMany(ctx, tx, destination.Name, pending, priority)
		count, pending, pendingBytes = count+len(pending), pending[:0], 0
		return err
	}
	for ; lines.Scan() && len(lines.Bytes()) <= maxBytes; number++ {
		line := lines.Bytes()
		if !utf8.Valid(line) || bytes.IndexByte(line, 0) >= 0 {
			return 0, fmt.Errorf("line %d is not UTF-8 text; save the file as UTF-8", number)
		}
		if len(bytes.TrimSpace(line)) == 0 {
			continue
		}
		if pending, pendingBytes = append(pending, string(line)), pendingBytes+len(line)+64; pendingBytes >= bytesPerEnqueue {
			if err := flush(); err != nil {
				return 0, err
			}
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) || len(lines.Bytes()) > maxBytes {
		return 0, fmt.Errorf("line %d is longer than the %d bytes that a message may have; raise --max-bytes with \"pgslots batch set\"", number, maxBytes)
	}
	if err := lines.Err(); err != nil {
		return 0, err
	}
	err = flush()
	return count, err
}

// interruptibleInput is standard input whose reads end with the context.
func interruptibleInput(ctx context.Context) io.Reader {
	reader, writer := io.Pipe()
	context.AfterFunc(ctx, func() { writer.CloseWithError(ctx.Err()) })
	go func() {
		_, err := io.Copy(writer, os.Stdin)
		writer.CloseWithError(err)
	}()
	return reader
}
