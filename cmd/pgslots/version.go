package main

import (
	"cmp"
	"context"
	"fmt"
	"runtime/debug"

	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/pgslots/schema"
)

// version is set by "make dist". Other builds have their module's.
var version string

func versionCommand() *cli.Command {
	return &cli.Command{
		Name:        "version",
		Usage:       "print this program's version, and the schema version that it installs",
		Description: "Example:\n  pgslots version",
		Action: func(context.Context, *cli.Command) error {
			if build, ok := debug.ReadBuildInfo(); ok && version == "" {
				version = build.Main.Version
			}
			fmt.Printf("pgslots %s, schema version %d\n", cmp.Or(version, "(devel)"), schema.Latest)
			return nil
		},
	}
}
