package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/schollz/progressbar/v3"
	"github.com/urfave/cli/v3"
	"golang.org/x/term"

	"github.com/pgslots/pgslots/cmd/pgslots/internal/plan"
	"github.com/pgslots/pgslots/internal/quantity"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/load"
)

func loadCommand() *cli.Command {
	return &cli.Command{
		Name:      "load",
		Usage:     "load a tree of queries on one snapshot, and print a line of JSON for each root row",
		ArgsUsage: "PLAN",
		Description: "PLAN is a YAML file, or - for standard input:\n\n" +
			"  query: SELECT id, title FROM tasks ORDER BY id\n  children:\n    notes:\n" +
			"      query: SELECT task_id, body FROM notes WHERE task_id = ANY($1)\n      parent_key: id\n      key: task_id\n\n" +
			"Example:\n  pgslots load tasks.yaml --max-bytes 32MiB > tasks.ndjson",
		DisableSliceFlagSeparator: true,
		Flags: []cli.Flag{
			&cli.StringSliceFlag{Name: "arg", Usage: "give the root query this `value` as $1; repeat it for $2 and so on"},
			&cli.StringSliceFlag{Name: "set", Usage: "make a setting for every query, as `name=value`; may be repeated"},
			&cli.StringFlag{Name: "mode", Value: "snapshot", Usage: "the `mode`: snapshot, read-committed (no consistency) or connection (only one)"},
			&cli.IntFlag{Name: "lanes", Value: 4, Usage: "use at most this `number` of connections, up to 64"},
			&cli.StringFlag{Name: "max-bytes", Value: "64MiB", Usage: "the `size` of rows to hold at once"},
			&cli.StringFlag{Name: "queue", Usage: "take slots of this `queue` instead of the role's"},
			keyFlag(),
			&cli.StringFlag{Name: "max-stall", Value: "5min", Usage: "fail, freeing the snapshot, when the output blocks for this `duration`"},
		},
		Action: runLoad,
	}
}

func runLoad(ctx context.Context, cmd *cli.Command) error {
	opts := load.Options{Lanes: cmd.Int("lanes"), Queue: cmd.String("queue"), Key: cmd.String("key")}
	maxBytes, err := quantity.Size("--max-bytes", cmd.String("max-bytes"))
	if err != nil || maxBytes < 4096 {
		return usagef(cmd, "--max-bytes must be a size of at least 4KiB, such as 32MiB or 1GB")
	}
	opts.MaxBytes = maxBytes
	if opts.Lanes < 1 || opts.Lanes > 64 {
		return usagef(cmd, "--lanes must be 1 to 64")
	}
	source := load.Snapshot
	switch strings.ReplaceAll(strings.ToLower(cmd.String("mode")), "_", "-") {
	case "snapshot":
	case "read-committed":
		source = load.ReadCommitted
	case "connection":
		opts.Lanes = 1
	default:
		return usagef(cmd, "--mode must be snapshot, read-committed or connection")
	}

	if opts.Setup, err = settingsSetup(cmd); err != nil {
		return err
	}

	root, err := readFile(ctx, argument(cmd, 0), plan.Read)
	if err != nil {
		return err
	}
	pool, err := openPool(ctx, cmd, opts.Lanes, plainConfig)
	if err != nil {
		return err
	}
	defer pool.Close()
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	stdout := output{abort: abort}
	opts.MaxStall = pgslots.Unlimited
	if err := pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		if stdout.maxStall, err = quantity.Duration(ctx, conn.Conn(), "--max-stall", cmd.String("max-stall")); err != nil {
			return usagef(cmd, "%w", err)
		}
		if stdout.maxStall < 0 {
			return usagef(cmd, "--max-stall must not be negative; give none to wait for ever")
		}
		return checkPlan(ctx, conn.Conn(), root, cmd.StringSlice("arg"), opts)
	}); err != nil {
		return err
	}

	// With SIGPIPE ignored a closed pipe is an error, after which the load is wound up properly.
	signal.Ignore(syscall.SIGPIPE)
	done := make(chan error, 1)
	go func() { done <- printRows(ctx, stdout, source(pool), root, opts) }()
	select {
	case err = <-done:
	case <-ctx.Done():
		// The load lets go of the server by itself, but a write to a full pipe never returns.
		select {
		case <-done:
		case <-time.After(time.Second):
		}
		err = ctx.Err()
	}
	if cause := context.Cause(ctx); err != nil && errors.Is(cause, errOutputStalled) {
		return cause
	}
	if errors.Is(err, errOutputClosed) {
		return nil
	}
	return err
}

// settingsSetup returns nil without --set.
func settingsSetup(cmd *cli.Command) (setup func(context.Context, *pgx.Conn) error, err error) {
	var names, values []string
	for _, setting := range cmd.StringSlice("set") {
		name, value, found := strings.Cut(setting, "=")
		if name = strings.TrimSpace(name); !found || name == "" {
			return nil, usagef(cmd, "--set takes a name and a value, as in --set app.tenant=42")
		}
		names, values = append(names, name), append(values, value)
	}
	if len(names) > 0 {
		setup = func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, "SELECT pg_catalog.set_config(name, value, true) FROM unnest($1::text[], $2::text[]) s (name, value)", names, values)
			if err != nil {
				return fmt.Errorf("--set: %w", err)
			}
			return nil
		}
	}
	return setup, nil
}

// checkPlan works under the load's settings, since a role or a search_path decides what the queries mean.
func checkPlan(ctx context.Context, conn *pgx.Conn, root *plan.Node, args []string, opts load.Options) error {
	tx, err := conn.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.ReadCommitted, AccessMode: pgx.ReadOnly})
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback(ctx) }()
	if opts.Setup != nil {
		if err := opts.Setup(ctx, conn); err != nil {
			return err
		}
	}
	return root.Check(ctx, conn, args)
}

// errOutputClosed is not any EPIPE: a write to a server that has gone gives that too.
var errOutputClosed = errors.New("the output was closed")

var errOutputStalled = errors.New("the output is incomplete: it blocked for longer than --max-stall; raise that, or write to a file")

// output is standard output. It watches for stalls itself, since load.Options.MaxStall reports only once a write returns.
type output struct {
	maxStall time.Duration
	abort    context.CancelCauseFunc
}

func (o output) Write(p []byte) (int, error) {
	if o.maxStall > 0 {
		defer time.AfterFunc(o.maxStall, func() { o.abort(errOutputStalled) }).Stop()
	}
	n, err := os.Stdout.Write(p)
	if errors.Is(err, syscall.EPIPE) {
		err = errOutputClosed
	}
	return n, err
}

func printRows(ctx context.Context, stdout io.Writer, source load.Source, root *plan.Node, opts load.Options) (err error) {
	var bar *progressbar.ProgressBar
	if term.IsTerminal(int(os.Stderr.Fd())) && !term.IsTerminal(int(os.Stdout.Fd())) {
		bar = progressbar.DefaultBytes(-1, "starting")
		stdout = io.MultiWriter(stdout, bar)
	}
	out := bufio.NewWriterSize(stdout, 64<<10)
	write, roots, described := root.Writer(out), int64(0), time.Time{}
	for row, loadErr := range load.Stream(ctx, source, root.Plan(), opts) {
		if err = loadErr; err != nil {
			break
		}
		write(row)
		if err = out.WriteByte('\n'); err != nil {
			break
		}
		if roots++; bar != nil && time.Since(described) > 100*time.Millisecond {
			described = time.Now()
			bar.Describe(humanize.Comma(roots) + " rows")
		}
	}
	// Also after a failure, so that the output ends with a whole line.
	if flushErr := out.Flush(); err == nil {
		err = flushErr
	}
	if bar != nil {
		_ = bar.Exit()
		fmt.Fprintln(os.Stderr, humanize.Comma(roots), "rows in all") // The bar is throttled, and stops short of this.
	}
	if err != nil && roots > 0 {
		return fmt.Errorf("%w\nthe output is incomplete: it stops after %d rows", err, roots)
	}
	return err
}
