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
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dustin/go-humanize/english"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"
	"github.com/urfave/cli/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/quantity"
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
		Flags: []cli.Flag{
			&cli.Int32Flag{Name: "priority", Usage: "the messages' priority, a `number`; higher is more urgent"},
			&cli.StringFlag{Name: "not-before", Usage: "keep them back until this `time`, such as 2030-01-31T09:00:00Z, or for a duration such as 10min"},
			&cli.StringFlag{Name: "expires-at", Usage: "make dead letters of those that have not gone out by this `time`, or within a duration"},
			&cli.StringFlag{Name: "dedup-key", Usage: "enqueue none of them if this `key` was used within the destination's window"},
		},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			destinations, err := batch.Destinations(ctx, conn)
			if err != nil {
				return err
			}
			i := slices.IndexFunc(destinations, func(d batch.Destination) bool { return d.Name == argument(cmd, 0) })
			if i < 0 {
				return fmt.Errorf("destination %q does not exist; create it with \"pgslots batch set\"", argument(cmd, 0))
			}
			opts := batch.SendOptions{Priority: int(cmd.Int32("priority")), DedupKey: cmd.String("dedup-key")}
			if opts.NotBefore, err = timeFlag(ctx, cmd, conn, "not-before"); err != nil {
				return usagef(cmd, "%w", err)
			}
			if opts.ExpiresAt, err = timeFlag(ctx, cmd, conn, "expires-at"); err != nil {
				return usagef(cmd, "%w", err)
			}
			if cmd.IsSet("dedup-key") && opts.DedupKey == "" {
				return usagef(cmd, "--dedup-key is empty; give a key, or leave it out")
			}
			var count int
			err = pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) (err error) {
				count, err = enqueueLines(ctx, tx, destinations[i], opts)
				return err
			})
			if errors.Is(err, errDuplicate) {
				fmt.Printf("Enqueued 0 messages: this is a duplicate, since key %q was used within the last %s.\n", opts.DedupKey, display.Timeout(destinations[i].DedupWindow))
				return nil
			} else if err != nil {
				return fmt.Errorf("nothing was enqueued: %w", err)
			}
			fmt.Printf("Enqueued %s.\n", english.Plural(count, "message", ""))
			return nil
		}),
	}
}

var errDuplicate = errors.New("the key has been used")

// timeFlag reads a time with its zone, or a duration, which it counts by the server's clock.
func timeFlag(ctx context.Context, cmd *cli.Command, conn *pgx.Conn, name string) (moment time.Time, err error) {
	text := cmd.String(name)
	if !cmd.IsSet(name) {
		return moment, nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02 15:04:05Z07:00", "2006-01-02 15:04:05Z07"} {
		if moment, err := time.Parse(layout, strings.ToUpper(strings.TrimSpace(text))); err == nil {
			return moment, nil
		}
	}
	// An interval could also be written 09:00, which is more likely meant as a time of day.
	delay, err := quantity.Duration(ctx, conn, "--"+name, text)
	if err != nil || delay < 0 || strings.ContainsAny(text, ":-") {
		return moment, fmt.Errorf("--%s must be a time with its zone, such as 2030-01-31T09:00:00Z, or a duration such as 10min", name)
	}
	var now int64
	err = conn.QueryRow(ctx, "SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint").Scan(&now)
	return time.UnixMicro(now).Add(delay), err
}

// sendAll gives the key to the first payload alone, on behalf of them all.
func sendAll(ctx context.Context, tx pgx.Tx, destination string, payloads []string, opts batch.SendOptions) error {
	if opts.DedupKey != "" && len(payloads) > 0 {
		sent, err := batch.Send(ctx, tx, destination, payloads[0], opts)
		if err != nil {
			return err
		} else if sent.Duplicate {
			return errDuplicate
		}
		payloads = payloads[1:]
	}
	if opts.NotBefore.IsZero() && opts.ExpiresAt.IsZero() {
		return batch.EnqueueMany(ctx, tx, destination, payloads, opts.Priority)
	}
	_, err := tx.Exec(ctx, "SELECT count(pgslots.batch_send($1, payload, $3, $4, NULL, $5)) FROM unnest($2::text[]) payload",
		destination, payloads, opts.Priority, zeronull.Timestamptz(opts.NotBefore), zeronull.Timestamptz(opts.ExpiresAt))
	return err
}

func enqueueLines(ctx context.Context, tx pgx.Tx, destination batch.Destination, opts batch.SendOptions) (count int, err error) {
	var pending []string
	pendingBytes := 0
	flush := func() error {
		err := sendAll(ctx, tx, destination.Name, pending, opts)
		opts.DedupKey = ""
		count, pending, pendingBytes = count+len(pending), pending[:0], 0
		return err
	}
	err = eachLine(interruptibleInput(ctx), int(min(destination.MaxBytes, longestLine)), func(line string) error {
		if pending, pendingBytes = append(pending, line), pendingBytes+len(line)+64; pendingBytes >= bytesPerEnqueue {
			return flush()
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	err = flush()
	return count, err
}

// eachLine visits the lines that are not blank. It takes UTF-16 too, after a byte order mark.
func eachLine(input io.Reader, maxBytes int, visit func(string) error) error {
	lines := bufio.NewScanner(transform.NewReader(input, unicode.BOMOverride(transform.Nop)))
	lines.Buffer(nil, maxBytes+len("\r\n"))
	number := 1
	for ; lines.Scan() && len(lines.Bytes()) <= maxBytes; number++ {
		line := lines.Bytes()
		if !utf8.Valid(line) || bytes.IndexByte(line, 0) >= 0 {
			return fmt.Errorf("line %d is not UTF-8 text; save the file as UTF-8", number)
		}
		if len(bytes.TrimSpace(line)) == 0 {
			continue
		}
		if err := visit(string(line)); err != nil {
			return err
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) || len(lines.Bytes()) > maxBytes {
		return fmt.Errorf("line %d is longer than the %d bytes that a message may have; raise --max-bytes with \"pgslots batch set\"", number, maxBytes)
	}
	return lines.Err()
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
