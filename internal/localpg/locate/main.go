// Command locate prints the folder of the PostgreSQL binaries that tests and the demo would use.
package main

import (
	"fmt"
	"os"

	"github.com/pgslots/pgslots/internal/localpg"
)

func main() {
	folder, err := localpg.FindBinaries()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	fmt.Println(folder)
}
