package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/ops/policy"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// partCommands are those that a file can run. Their flags are its keys, and are judged by the same code.
var partCommands = map[string]func() *cli.Command{"proxy": proxyCommand, "monitor": monitorCommand, "guard": guardCommand, "govern": governCommand}

// policyFile is a policy with the parts of its serve section.
type policyFile struct {
	*policy.Policy
	// sections are by name, such as "guard" or "govern app".
	sections map[string]*section
	proxy    proxy.Config
	monitor  *watcher
}

// section is a part's lines in the file.
type section struct {
	policy.Part
	flags *cli.Command
	// run is nil for the proxy and the monitor.
	run part
}

func keyOf(flag string) string { return strings.ReplaceAll(flag, "-", "_") }

// readPolicy opens no other file, since apply may run on another machine than serve.
func readPolicy(text io.Reader) (*policyFile, error) {
	p, err := policy.Read(text)
	if err != nil {
		return nil, err
	}
	keys := map[string][]string{}
	for name, command := range partCommands {
		for _, flag := range command().Flags {
			keys[name] = append(keys[name], keyOf(flag.Names()[0]))
		}
	}
	parts, err := p.Parts(keys)
	if err != nil {
		return nil, err
	}
	f := &policyFile{Policy: p, sections: map[string]*section{}}
	hasProxy := slices.ContainsFunc(parts, func(p policy.Part) bool { return p.Command == "proxy" })
	for _, part := range parts {
		s := &section{Part: part, flags: partCommands[part.Command]()}
		if err := f.add(s, hasProxy); err != nil {
			return nil, s.explain(err)
		}
	}
	return f, nil
}

func (f *policyFile) add(s *section, hasProxy bool) (err error) {
	f.sections[s.name()] = s
	if err := s.setFlags(); err != nil {
		return err
	}
	switch {
	case s.flags.IsSet("metrics-listen"):
		err = errors.New("leave out --metrics-listen: all metrics and /readyz are at the monitor's address")
	case s.flags.Bool("from-proxy") && !hasProxy:
		err = errors.New(`--from-proxy needs "proxy:" under serve`)
	case s.Command == "proxy":
		f.proxy, err = proxyConfig(s.flags)
	case s.Command == "monitor":
		f.monitor, err = monitorFlags(s.flags)
	case s.Command == "guard":
		s.run, err = guardPart(s.flags)
	default:
		s.run, err = governorPart(s.flags, s.Queue)
	}
	return err
}

func (s *section) name() string { return strings.TrimSuffix(s.Command+" "+s.Queue, " ") }

func (s *section) setFlags() error {
	for _, flag := range s.flags.Flags {
		// Until then, a list's values would be split at commas.
		if err := flag.PreParse(); err != nil {
			return err
		}
		name := flag.Names()[0]
		values := s.Values[keyOf(name)]
		if _, repeats := flag.(*cli.StringSliceFlag); len(values) > 1 && !repeats {
			return fmt.Errorf("--%s takes one value, not a list", name)
		}
		for _, value := range values {
			if s.flags.Set(name, value) == nil {
				continue
			}
			if _, isSwitch := flag.(*cli.BoolFlag); isSwitch {
				return fmt.Errorf("--%s must be true or false", name)
			}
			return fmt.Errorf("--%s must be a whole number", name)
		}
	}
	return nil
}

var flagInText = regexp.MustCompile(`\B--[a-z]+(-[a-z]+)*`)

// explain puts an error about flags in the file's terms, at the line of the first key that it names.
func (s *section) explain(err error) error {
	if err == nil {
		return nil
	}
	line := 0
	text, _, _ := strings.Cut(describe(err), "\nsee \"")
	text = flagInText.ReplaceAllStringFunc(text, func(flag string) string {
		line = cmp.Or(line, s.Lines[keyOf(flag[2:])])
		return keyOf(flag[2:])
	})
	return fmt.Errorf("line %d: %s: %s", cmp.Or(line, s.Line), s.name(), text)
}

// sameAs takes nil for a part that a file lacks.
func (s *section) sameAs(other *section, except ...string) bool {
	if s == nil || other == nil {
		return s == other
	}
	a, b := maps.Clone(s.Values), maps.Clone(other.Values)
	for _, key := range except {
		a[key], b[key] = nil, nil
	}
	return maps.EqualFunc(a, b, slices.Equal)
}

// apply checks the queues only for a file with a governor, since that takes another read of the lock table.
func (f *policyFile) apply(ctx context.Context, conn *pgx.Conn, opts policy.Options) ([]string, error) {
	for _, s := range f.sections {
		if s.Command == "govern" {
			opts.Check = f.checkQueues
		}
	}
	return policy.Apply(ctx, conn, f.Policy, opts)
}

// checkQueues finds a governor that would have nothing to govern.
func (f *policyFile) checkQueues(queues []pgslots.Queue) error {
	for _, name := range slices.Sorted(maps.Keys(f.sections)) {
		s := f.sections[name]
		switch i := slices.IndexFunc(queues, func(q pgslots.Queue) bool { return q.Name == s.Queue }); {
		case s.Command != "govern":
		case i < 0:
			return s.explain(errors.New("there is no such queue; define it under roles or queues, or correct the name"))
		case queues[i].ActiveLimit == pgslots.Unlimited:
			return s.explain(errors.New("the queue needs an active_limit, which is the most that the governor will allow"))
		case s.flags.IsSet("floor") && s.flags.Int("floor") > queues[i].ActiveLimit:
			return s.explain(fmt.Errorf("--floor is above the queue's limit, which is %d", queues[i].ActiveLimit))
		}
	}
	return nil
}
