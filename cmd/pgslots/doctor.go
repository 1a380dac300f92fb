package main

import (
	"context"
	"fmt"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/doctor"
)

func olderThanFlag() cli.Flag {
	return &cli.StringFlag{Name: "older-than", Value: "1min", Usage: "the `duration` after which a waiter counts as old, and a holder as idle"}
}

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name: "doctor", Usage: "check the set-up and what is going on, and name the cures",
		Description: "It exits with 1 on a fault, and with 0 on warnings alone.\n\nExample:\n  pgslots doctor",
		Flags:       []cli.Flag{olderThanFlag(), &cli.BoolFlag{Name: "json", Usage: "print one JSON object"}},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			tooLong, err := positiveDuration(cmd, "older-than")
			if err != nil {
				return err
			}
			checks, err := doctor.Examine(ctx, conn, tooLong)
			if err != nil {
				return err
			}
			faults := 0
			for _, check := range checks {
				if check.Level == doctor.Fault {
					faults++
				}
			}
			if cmd.Bool("json") {
				err = printJSON(os.Stdout, map[string][]doctor.Result{"checks": checks})
			} else {
				printChecks(checks)
			}
			if err == nil && faults > 0 {
				return fmt.Errorf("%d of %d checks found a fault", faults, len(checks))
			}
			return err
		}),
	}
}

func printChecks(checks []doctor.Result) {
	for _, check := range checks {
		fmt.Printf("%-8s %s\n", check.Level, check.Check)
		for i, f := range check.Findings {
			fmt.Printf("           %s\n", display.Text(f.Problem))
			if i == len(check.Findings)-1 || check.Findings[i+1].Cure != f.Cure {
				fmt.Printf("           cure: %s\n", display.Text(f.Cure))
			}
		}
	}
}
