package main

import (
	"github.com/urfave/cli/v3"
)

func limitCommand() *cli.Command {
	return &cli.Command{
		Name:      "limit",
		Usage:     "limit a role to N active transactions",
		ArgsUsage: "ROLE N",
		Description: "ROLE is the exact name. N is 0 to 10000, where 0 holds everyone back; none or -1 lifts the limit.\n" +
			"Settings that are left out stay as they are.\n\n" +
			"Example:\n  pgslots limit reports 4 --queue-timeout 5min --max-waiting 50\n  pgslots limit app 8 --key-from app.tenant --key-limit 3",
		Flags:  settingsFlags(false),
		Action: configure("set_role_limit"),
	}
}
