package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/hosted"
	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/policy"
	"github.com/pgslots/pgslots/internal/ops/upstream"
	"github.com/pgslots/pgslots/internal/pgcall"
)

const shortestRetry, longestRetry = time.Second, 30 * time.Second

func serveCommand() *cli.Command {
	return &cli.Command{
		Name: "serve", ArgsUsage: "FILE", Usage: "apply a policy file, and run its proxy, governors, guard and monitor",
		Description: "Under \"serve:\" the file has proxy, monitor, guard, and govern with a line for each queue. Their keys are those\n" +
			"commands' flags, with underscores. SIGHUP reads the file again. SIGTERM or Ctrl-C lets transactions finish.\n\n" +
			"Example:\n  pgslots advise > policy.yaml\n  pgslots serve policy.yaml",
		Flags:  []cli.Flag{pruneFlag()},
		Action: runServe,
	}
}

// server runs a file's parts. The proxy and the monitor keep the ports and the settings of the first file.
type server struct {
	*host
	cmd     *cli.Command
	first   *policyFile
	running map[string]*runningPart
	// reloads go to the proxy.
	reloads chan *tls.Certificate
}

type runningPart struct {
	*section
	stop func()
}

func runServe(ctx context.Context, cmd *cli.Command) (err error) {
	s, requests := &server{host: newHost(), cmd: cmd, running: map[string]*runningPart{}, reloads: make(chan *tls.Certificate)}, hangups()
	if s.connection, err = plainConfig(cmd); err != nil {
		return err
	}
	s.latencies.database = cmp.Or(s.connection.Database, s.connection.User)
	if s.first, err = s.read(ctx); err != nil {
		return err
	}
	// The file takes effect only once the ports are open, so that one that is taken changes nothing.
	changes, err := s.apply(ctx, s.first, true)
	if err != nil {
		return err
	}
	if m := s.first.monitor; m != nil {
		if err := m.open(ctx, cmd, s.host); err != nil {
			return err
		}
		defer m.close()
	} else {
		stop, err := s.relayEvents(ctx, cmd)
		if err != nil {
			return err
		}
		defer stop()
	}

	// The other parts go on while the proxy lets its transactions finish.
	var others sync.WaitGroup
	defer others.Wait()
	living, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var refusal error
	start := func() bool {
		if len(changes) > 0 {
			_, refusal = s.apply(ctx, s.first, false)
		}
		if refusal != nil {
			stop()
			return false
		}
		if m := s.first.monitor; m != nil && len(changes) > 0 {
			m.Sample(ctx) // Its first had none of them.
		}
		others.Go(func() { s.follow(living, requests) })
		return true
	}
	switch {
	case s.first.sections["proxy"] != nil:
		err = s.runProxy(ctx, start, func(work func(context.Context)) { others.Go(func() { work(living) }) })
	case s.first.monitor != nil:
		err = s.first.sections["monitor"].explain(s.first.monitor.listenAndServe(ctx, start))
	case start():
		<-ctx.Done()
	}
	return cmp.Or(refusal, err)
}

// read checks all of the file that can be checked with no server.
func (s *server) read(ctx context.Context) (*policyFile, error) {
	f, err := readFile(ctx, argument(s.cmd, 0), readPolicy)
	if err != nil {
		return nil, err
	}
	if len(f.sections) == 0 {
		return nil, errors.New(`the file has nothing to run; add a line such as "serve: {proxy: {}, monitor: {}, guard: {}}"`)
	}
	if p := f.sections["proxy"]; p != nil {
		if p.Values["upstream"] == nil {
			var mode, rootCert string
			f.proxy.Upstream, mode, rootCert = upstream.Of(s.connection)
			f.proxy.UpstreamSSLRootCert = cmp.Or(f.proxy.UpstreamSSLRootCert, rootCert)
			if p.Values["upstream_sslmode"] == nil {
				f.proxy.UpstreamSSLMode = mode
			}
		}
		if f.proxy.Upstream == p.flags.String("listen") {
			return nil, p.explain(errors.New("--listen is the server's address too; connect serve to the server itself, and give the proxy a port of its own"))
		}
		f.proxy.Certificate, err = loadCertificate(p.flags)
		if err := cmp.Or(err, checkUpstream("upstream-sslrootcert", f.proxy)); err != nil {
			return nil, p.explain(err)
		}
	}
	return f, nil
}

// apply waits for a server that is away. A dry run shows nothing, since the real one will.
func (s *server) apply(ctx context.Context, f *policyFile, dryRun bool) (changes []string, err error) {
	apply := connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) (err error) {
		changes, err = f.apply(ctx, conn, policy.Options{Prune: cmd.Bool("prune"), DryRun: dryRun, Quiet: dryRun})
		return err
	})
	for logged := false; ; logged = true {
		if err = apply(ctx, s.cmd); !pgcall.IsAway(err) {
			break
		} else if !logged {
			s.logger.Warn("cannot reach the server; the file is applied once it answers", "error", err)
		}
		if !interrupt.Sleep(ctx, shortestRetry) {
			return nil, ctx.Err()
		}
	}
	if err == nil && !dryRun {
		for _, change := range changes {
			s.logger.Info("changed", "what", change)
		}
	}
	return changes, err
}

// follow keeps the governors and the guard as the latest good file has them, until the context ends.
func (s *server) follow(ctx context.Context, requests <-chan os.Signal) {
	defer s.reconcile(ctx, nil)
	s.reconcile(ctx, s.first.sections)
	s.logger.Info("applied the file")
	for {
		select {
		case <-ctx.Done():
			return
		case <-requests:
		}
		f, err := s.read(ctx)
		if err == nil {
			_, err = s.apply(ctx, f, false)
		}
		if err != nil {
			s.logger.Error("cannot use the file, so nothing has changed", "error", describe(err))
			continue
		}
		s.reconcile(ctx, f.sections)
		// A certificate is only renewed. A first one would make the proxy refuse its clients, who use no TLS.
		var certificate *tls.Certificate
		var renewed []string
		if s.first.proxy.Certificate != nil && f.proxy.Certificate != nil {
			certificate, renewed = f.proxy.Certificate, []string{"tls_cert", "tls_key"}
		}
		if s.first.sections["proxy"] != nil {
			select {
			case s.reloads <- certificate:
			case <-ctx.Done():
			}
		}
		for _, name := range []string{"proxy", "monitor"} {
			if !f.sections[name].sameAs(s.first.sections[name], renewed...) {
				s.logger.Warn("a part keeps its former settings until serve is started again", "part", name)
			}
		}
		s.logger.Info("applied the file again")
	}
}

// reconcile leaves a part alone whose settings are the same.
func (s *server) reconcile(ctx context.Context, sections map[string]*section) {
	for name, p := range s.running {
		if !p.sameAs(sections[name]) {
			p.stop()
			delete(s.running, name)
		}
	}
	for name, section := range sections {
		if section.run != nil && s.running[name] == nil {
			ctx, cancel := context.WithCancel(ctx)
			var running sync.WaitGroup
			running.Go(func() { s.keepRunning(ctx, section) })
			s.running[name] = &runningPart{section, func() { cancel(); running.Wait() }}
		}
	}
}

func (s *server) keepRunning(ctx context.Context, section *section) {
	for pause := shortestRetry; ctx.Err() == nil; pause = min(2*pause, longestRetry) {
		if err := section.run(ctx, s.host); ctx.Err() == nil {
			s.logger.Error("a part cannot run; the others go on, and it is tried again", "error", section.explain(err), "after", pause)
			interrupt.Sleep(ctx, pause)
		}
	}
}

// runProxy serves the monitor's site too, so that a second copy can take both ports. start is called once they are open,
// and beside runs work until the proxy has ended.
func (s *server) runProxy(ctx context.Context, start func() bool, beside func(func(context.Context))) error {
	p, config, m := s.first.sections["proxy"], s.first.proxy, s.first.monitor
	config.Logger, config.Reload, config.Latencies, config.OnSlow = s.logger, s.reloads, &s.latencies, s.recordSlow
	if m != nil {
		config.MetricsListen, config.Metrics, config.Site = m.flags.String("listen"), s.metrics, m.site
		config.SiteName, config.OnDelay = s.latencies.database, s.recordDelay
	}
	if p.Values["upstream"] == nil && upstream.HasSeveral(s.connection) {
		moves := make(chan string)
		beside(func(ctx context.Context) { upstream.Follow(ctx, s.connection, moves) })
		select {
		case config.Upstream = <-moves:
			config.Moves = moves
		case <-ctx.Done():
			return nil
		}
	}
	config.OnListen = func(clients, site net.Addr) {
		if !start() {
			return
		}
		fmt.Println("Point the application at", reachable(clients))
		if m != nil {
			m.announce(site)
			beside(m.Run)
		}
	}
	err := serveProxy(ctx, p.flags.String("listen"), config)
	if cause, failed := errors.AsType[*net.OpError](err); failed && errors.Is(err, hosted.ErrMetricsPort) {
		return s.first.sections["monitor"].explain(fmt.Errorf("%w; choose another --listen, or stop the monitor that has the port", cause))
	}
	return p.explain(err)
}
