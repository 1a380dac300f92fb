// Package hosted is what passes between "pgslots serve" and the proxy that it runs. It is no part of the proxy's API.
package hosted

import (
	"errors"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgslots/pgslots/pgslots"
)

// ErrMetricsPort marks a failure to open the port of the metrics, as against that of the clients.
var ErrMetricsPort = errors.New("cannot open the port of the metrics")

// Hooks may all be left out.
type Hooks struct {
	// Moves gives the upstream for new connections after a failover.
	Moves <-chan string
	// Metrics gets the proxy's metrics. Site answers every request to their port but /readyz.
	Metrics *prometheus.Registry
	Site    http.Handler
	// SiteName keeps a proxy with another Site from taking over the ports.
	SiteName string
	// OnListen is called once the ports are open, and before a client is accepted. metrics is nil if they have no port.
	OnListen func(clients, metrics net.Addr)
	// Latencies gets the times of the statements whose shape is quick.
	Latencies Latencies
	// OnDelay is called as an attempt to take a slot ends that was refused, timed out, or took 5 ms or more. The client waits for it.
	OnDelay func(Statement, pgslots.Wait)
	// OnSlow is called when a shape has become slow, with the time of the run that showed it.
	OnSlow func(Statement, time.Duration)
}

// Statement says whose work a statement is, without its constants.
type Statement struct {
	Database, Role, Queue, Key string
	// PID is that of its session on the server.
	PID int
	// Shape is the same for statements that differ only in their constants. Outline is how this one starts.
	Shape   uint64
	Outline string
}

// Latencies takes the times of statements. Clients wait for its methods.
type Latencies interface {
	// Wanted makes the proxy time the roles that have no queue too.
	Wanted() bool
	Observe(database string, took time.Duration)
}
