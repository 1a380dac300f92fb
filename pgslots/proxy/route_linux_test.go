package proxy_test

import (
	"net"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

func TestTheManualsRulesCloseTheDirectRoute(t *testing.T) {
	inParallel(t)
	manual, err := os.ReadFile("../../docs/proxy.md")
	h.Check(t, err)
	rules := strings.Join(regexp.MustCompile(`(?m)^ +(host|local) .*\n`).FindAllString(string(manual), -1), "")
	cluster := h.Cluster(t)
	h.Connect(t, cluster.DSN()).Exec("CREATE ROLE reports LOGIN PASSWORD 'secret'")
	restartWith(t, cluster, strings.Replace(rules, "10.0.0.5", "127.0.0.1", 1)+"host all all all scram-sha-256")

	// The proxy comes from 127.0.0.1, and the tool from another address of this host.
	login := func(address string) error {
		config := h.Config(t, h.Via(t, address, "dbname=postgres user=reports password=secret"))
		config.DialFunc = (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}).DialContext
		conn, err := pgx.ConnectConfig(t.Context(), config)
		if err != nil {
			return err
		}
		return conn.Close(t.Context())
	}
	h.Check(t, login(serve(t, cluster.DSN(), proxy.Config{}).address))
	h.WantSQLState(t, "the direct route", login(h.Address(t, cluster.DSN())), "28000")
}
