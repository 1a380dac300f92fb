package main

import (
	"context"
	"fmt"
	"runtime/debug"

	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/pgslots/schema"
)

func versionCommand() *cli.Command {
	return &cli.Command{
		Name:        "version",
		Usage:       "print this program's version, and the schema version that it installs",
		Description: "Example:\n  pgslots version",
		Action: func(context.Context, *cli.Command) error {
			version := "(devel)"
			if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "" {
				version = build.Main.Version
			}
			fmt.Printf("pgslots %s, schema version %d\n", version, schema.Latest)
			return nil
		},
	}
}
