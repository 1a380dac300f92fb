package localpg

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Settings trade durability, which a throwaway server has no use for, for speed.
var Settings = []string{"fsync=off", "max_connections=300", "max_prepared_transactions=10", "wal_level=logical"}

// Cluster is a data directory and, once started, its server on a loopback port.
type Cluster struct {
	*Sandbox
	Binaries string
	Data     string
	Password string
	Port     int
	// Overrides are settings, as name=value, that win over the usual ones.
	Overrides []string
}

// New returns a cluster whose data directory is yet to be filled, by Init or by a base backup.
func New(binaries string) (*Cluster, error) {
	sandbox, err := NewSandbox()
	if err != nil {
		return nil, err
	}
	return &Cluster{Sandbox: sandbox, Binaries: binaries, Data: filepath.Join(sandbox.Dir, "data"), Password: rand.Text()}, nil
}

// Launch creates, initialises and starts a cluster.
func Launch(ctx context.Context, binaries string, overrides ...string) (*Cluster, error) {
	c, err := New(binaries)
	if err != nil {
		return nil, err
	}
	c.Overrides = overrides
	if err = c.Init(ctx); err == nil {
		err = c.Start(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// Tool runs one of PostgreSQL's programs.
func (c *Cluster) Tool(ctx context.Context, name string, args ...string) error {
	return c.Run(ctx, filepath.Join(c.Binaries, name), args...)
}

// Init creates the data directory.
func (c *Cluster) Init(ctx context.Context) error {
	if Quick {
		return c.copyOriginal(ctx)
	}
	return c.initdb(ctx)
}

// initdb asks for passwords, since other users of the machine can reach the port.
func (c *Cluster) initdb(ctx context.Context) error {
	password, err := StoredPassword(c.Password)
	if err != nil {
		return err
	}
	passwordFile, err := c.WriteFile("password", password)
	if err != nil {
		return err
	}
	return c.Tool(ctx, "initdb", "--pgdata", c.Data, "--username", "postgres", "--pwfile", passwordFile,
		"--auth-host", "scram-sha-256", "--auth-local", "trust", "--encoding", "UTF8", "--no-sync")
}

// Start starts the server, on the port it had before if there is one, and returns once it accepts connections.
func (c *Cluster) Start(ctx context.Context) error {
	log := filepath.Join(c.Dir, "server.log")
	const attempts = 3 // Another program can take a free port before the server binds it.
	for attempt := 1; ; attempt++ {
		if c.Port == 0 || attempt > 1 {
			var err error
			if c.Port, err = FreePort(ctx); err != nil {
				return err
			}
		}
		options := fmt.Sprintf("-h 127.0.0.1 -p %d -k '' -c %s", c.Port, strings.Join(slices.Concat(Settings, c.Overrides), " -c "))
		// Not cancellable: the janitor can only stop a server that has written its pid file.
		err := c.Tool(context.WithoutCancel(ctx), "pg_ctl", "start", "--pgdata", c.Data, "--log", log, "--options", options)
		if err == nil {
			return ctx.Err()
		}
		if attempt == attempts {
			output, _ := os.ReadFile(log) //nolint:gosec // our own folder
			return fmt.Errorf("%w\n%s", err, output)
		}
	}
}

// Stop shuts the server down cleanly and keeps its data.
func (c *Cluster) Stop(ctx context.Context) error {
	return c.Tool(ctx, "pg_ctl", "stop", "--pgdata", c.Data, "--mode", "fast")
}

// DSN connects as the superuser.
func (c *Cluster) DSN() string {
	return fmt.Sprintf("postgres://postgres:%s@127.0.0.1:%d/postgres?sslmode=disable", c.Password, c.Port)
}
