package pgtest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/ory/dockertest/v3"
	"github.com/ory/dockertest/v3/docker"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/localpg"
)

func startContainer(ctx context.Context) (*Server, error) {
	pool, err := dockertest.NewPool("")
	if err != nil {
		return nil, err
	}
	if err := pool.Client.PingWithContext(ctx); err != nil {
		return nil, err
	}
	password := rand.Text()
	// The time limit removes the container of a process that was killed.
	command := []string{"timeout", "1h", "docker-entrypoint.sh", "postgres"}
	for _, setting := range localpg.Settings {
		command = append(command, "-c", setting)
	}
	container, err := pool.RunWithOptions(&dockertest.RunOptions{
		Repository:   "postgres",
		Tag:          "18",
		Env:          []string{"POSTGRES_PASSWORD=" + password},
		Cmd:          command,
		PortBindings: map[docker.Port][]docker.PortBinding{"5432/tcp": {{HostIP: "127.0.0.1"}}},
	}, func(host *docker.HostConfig) { host.AutoRemove = true })
	if err != nil {
		return nil, err
	}
	server := &Server{
		DSN:      fmt.Sprintf("postgres://postgres:%s@127.0.0.1:%s/postgres?sslmode=disable", password, container.GetPort("5432/tcp")),
		stop:     container.Close,
		template: new(template),
	}

	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for ; ctx.Err() == nil; interrupt.Sleep(ctx, 100*time.Millisecond) {
		if err = server.exec(ctx, "SELECT"); err == nil {
			return server, nil
		}
	}
	return nil, errors.Join(fmt.Errorf("the container did not accept connections: %w", cmp.Or(err, ctx.Err())), server.Close())
}
