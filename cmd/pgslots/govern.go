package main

import (
	"context"
	"strconv"
	"strings"

	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/pgslots/govern"
)

func governCommand() *cli.Command {
	return &cli.Command{
		Name: "govern", ArgsUsage: "QUEUE", Usage: "tune a queue's limit to keep a latency, the replica lag or any number healthy",
		Description: "It keeps the effective limit between the floor and the queue's own limit, which is back when it stops. Signals can be combined.\n" +
			"A second governor of the same queue stands by. Connect it to the server itself, not through a pooler.\n" +
			"If waiters fill your application's own pool, the probe sees nothing wrong; give the queue a smaller --max-waiting.\n\n" +
			"Example:\n  pgslots govern reports --latency 10ms --max-hold 30min\n  pgslots govern backfill --floor 0 --replica-lag 5s\n" +
			"  pgslots govern etl --signal 'SELECT count(*) FROM pg_locks WHERE NOT granted AND relation IS NOT NULL' --below 5",
		DisableSliceFlagSeparator: true,
		Flags: []cli.Flag{
			&cli.IntFlag{Name: "floor", HideDefault: true, Usage: "the lowest `limit` to allow, by default one slot for a twentieth of the time; 0 may stop the queue"},
			&cli.StringFlag{Name: "latency", Usage: "keep the 90th percentile of the probe's time below this `duration`"},
			&cli.StringSliceFlag{Name: "probe", Usage: "the `SQL` to time, by default SELECT 1; a typical web query is better, or several, timed together"},
			&cli.BoolFlag{Name: "from-proxy", Usage: "under \"pgslots serve\", time the quick statements at the proxy, and the probe only while there are none"},
			&cli.StringFlag{Name: "replica-lag", Usage: "keep the worst standby's replay lag below this `duration`"},
			&cli.StringSliceFlag{Name: "signal", Usage: "`SQL` that gives one number; each needs its --below"},
			&cli.StringSliceFlag{Name: "below", Usage: "keep the --signal below this `number`"},
			&cli.StringFlag{Name: "max-hold", Usage: "cancel a holder older than this `duration` when a waiter needs its slot, and disconnect it if it stays"},
			&cli.StringFlag{Name: "metrics-listen", Usage: "serve the signals and the limit to Prometheus at `HOST:PORT`"},
		},
		Action: alone(func(cmd *cli.Command) (part, error) {
			if cmd.Bool("from-proxy") {
				return nil, usagef(cmd, "--from-proxy needs the proxy in the same process; use \"pgslots serve\"")
			}
			return governorPart(cmd, argument(cmd, 0))
		}),
	}
}

func governorFlags(cmd *cli.Command) (config govern.Config, err error) {
	config = govern.Config{Probe: cmd.StringSlice("probe")}
	if cmd.IsSet("floor") {
		config.Floor = new(cmd.Int("floor"))
	}
	if err := optionalDurations(cmd, durationFlags{"latency": &config.Latency, "replica-lag": &config.ReplicaLag, "max-hold": &config.MaxHold}); err != nil {
		return config, err
	}
	queries, bounds := cmd.StringSlice("signal"), cmd.StringSlice("below")
	switch {
	case cmd.Int("floor") < 0:
		return config, usagef(cmd, "--floor must be 0 or more")
	case len(queries) != len(bounds):
		return config, usagef(cmd, "each --signal needs one --below, the number that it must stay under")
	case cmd.IsSet("probe") && (config.Latency == 0 || strings.TrimSpace(strings.Join(config.Probe, "")) == ""):
		return config, usagef(cmd, "--probe needs a query, and --latency, the goal for its time")
	case cmd.Bool("from-proxy") && config.Latency == 0:
		return config, usagef(cmd, "--from-proxy needs --latency, the goal for the quick statements' times")
	case config.Latency == 0 && config.ReplicaLag == 0 && config.MaxHold == 0 && len(queries) == 0:
		return config, usagef(cmd, "say what must stay healthy: --latency, --replica-lag, --signal with --below, or --max-hold")
	}
	for i, query := range queries {
		below, err := strconv.ParseFloat(strings.TrimSpace(bounds[i]), 64)
		if err != nil {
			return config, usagef(cmd, "--below must be a plain number, such as 100 or 0.5")
		}
		config.Signals = append(config.Signals, govern.Signal{SQL: query, Below: below})
	}
	return config, nil
}

func governorPart(cmd *cli.Command, queue string) (part, error) {
	config, err := governorFlags(cmd)
	return func(ctx context.Context, h *host) error {
		config.Queue, config.Logger, config.Metrics = queue, h.logger, h.metrics
		config.OnChange, config.OnRunaway = h.recordChange, h.recordRunaway
		if cmd.Bool("from-proxy") {
			config.Latencies = new(govern.Latencies)
			defer h.latencies.feed(config.Latencies)()
		}
		return govern.Run(ctx, h.connection, config)
	}, err
}
