//go:build !unix

package harness

import (
	"errors"
	"os"
)

func lockAgainstOtherProcesses(*os.File) error {
	return errors.New("the tests of the pgslots command need a Unix system")
}
