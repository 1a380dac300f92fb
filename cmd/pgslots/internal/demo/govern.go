package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strconv"
	"strings"
	"time"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/govern"
)

// probe is a page view that changes nothing.
var probe = []string{"BEGIN READ WRITE", strings.Replace(countVisit, "$1", "0", 1), strings.Replace(latestOrders, "$1", "1", 1), "COMMIT"}

// RunGoverned measures the web under a limit that is too high, and again once a governor has had time to find a better one.
func RunGoverned(ctx context.Context, dsn string, config Config, results, progress io.Writer) error {
	load, role, err := openShop(ctx, dsn, config, progress)
	if err != nil {
		return err
	}
	defer load.close()
	if err := pgslots.SetRoleLimit(ctx, load.web, role, pgslots.Settings{ActiveLimit: &config.Limit}); err != nil {
		return err
	}
	fixed := "limit " + strconv.Itoa(config.Limit)
	// Neither run counts its start, in which no report finishes.
	load.settling = config.Duration / 2
	before, err := load.measure(ctx, newProgress(progress, "Run 1 of 2, "+fixed, load.settling+config.Duration))
	if err != nil {
		return err
	}

	goal := max(percentile(before.webLatencies, 90)/3, 100*time.Microsecond).Round(100 * time.Microsecond)
	_, _ = fmt.Fprintf(progress, "Run 2 of 2, with a goal of a third of the web's p90: pgslots govern %s --latency %v --probe '...'\n", display.Text(role), goal)
	load.settling = config.Duration * 3 / 2
	after, limit, err := load.measureGoverned(ctx, govern.Config{
		Queue: role, Latency: goal, Probe: probe, Logger: slog.New(slog.NewTextHandler(progress, &slog.HandlerOptions{ReplaceAttr: briefly(time.Now())})),
	})
	if err != nil {
		return err
	}

	table := display.NewTable("", fixed, "governed")
	for _, p := range []int{50, 90, 99} {
		table.Add(fmt.Sprint("web p", p), milliseconds(percentile(before.webLatencies, p)), milliseconds(percentile(after.webLatencies, p)))
	}
	table.Add("reports finished", strconv.Itoa(before.reportsFinished), strconv.Itoa(after.reportsFinished))
	table.Add("limit at the end", strconv.Itoa(config.Limit), strconv.Itoa(limit))
	_, err = fmt.Fprintf(results, "\n%d web clients beside %d reporting clients, %v a run. The governor had a goal of %s, and %v to settle:\n\n%s",
		webClients, config.Reporters, config.Duration, milliseconds(goal), load.settling, table)
	return err
}

// briefly gives a log line the seconds since the start, and leaves out what is the same in all.
func briefly(started time.Time) func([]string, slog.Attr) slog.Attr {
	return func(_ []string, attr slog.Attr) slog.Attr {
		switch attr.Key {
		case slog.TimeKey:
			return slog.Duration("after", time.Since(started).Round(100*time.Millisecond))
		case slog.LevelKey, "queue":
			return slog.Attr{}
		}
		return attr
	}
}

func (w workload) measureGoverned(ctx context.Context, config govern.Config) (m measurement, limit int, err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	ended := make(chan error, 1)
	go func() {
		ended <- govern.Run(ctx, w.web.Config().ConnConfig, config)
		stop()
	}()
	if m, err = w.measure(ctx, newProgress(io.Discard, "", 0)); err == nil {
		err = w.web.QueryRow(ctx, "SELECT effective_limit FROM pgslots.queues").Scan(&limit)
	}
	stop()
	return m, limit, errors.Join(<-ended, err)
}
