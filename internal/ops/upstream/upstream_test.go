package upstream

import (
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
)

func TestTheProxyChecksTheServerAsTheConnectionStringDoes(t *testing.T) {
	t.Setenv("PGSSLROOTCERT", "")
	for dsn, want := range map[string]string{
		"host=db port=1 sslmode=disable":                            "db:1 disable ",
		"host=db port=1 sslmode=allow":                              "db:1 allow ",
		"host=db,other port=1 sslmode=prefer":                       "db:1 prefer ",
		"host=::1 port=1 sslmode=require":                           "[::1]:1 require ",
		"host=db port=1 sslmode=verify-ca":                          "db:1 verify-ca ",
		"host=db port=1 sslmode=verify-full sslrootcert='system'":   "db:1 verify-full system",
		"postgres://db:1/?sslmode=verify-full&sslrootcert=syst%65m": "db:1 verify-full system",
		"host=/run/postgresql port=1 sslmode=prefer":                "/run/postgresql/.s.PGSQL.1 disable ",
	} {
		config, err := pgx.ParseConfig(dsn)
		if err != nil {
			t.Fatal(err)
		}
		if address, mode, rootCert := Of(config); fmt.Sprint(address, " ", mode, " ", rootCert) != want {
			t.Errorf("%s: got %s %s %s, want %s", dsn, address, mode, rootCert, want)
		}
	}
}
