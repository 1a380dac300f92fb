package harness

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"sync"
)

// Transcript is output that a test reads while it is being written.
type Transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (t *Transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *Transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

// Daemon is a program that runs in the background, and is killed when the test ends.
type Daemon struct {
	*os.Process
	// Output is both of its streams.
	Output Transcript
	t      T
	code   func() int
}

// Start starts a program in the background.
func Start(t T, cmd *exec.Cmd) *Daemon {
	t.Helper()
	d := &Daemon{t: t}
	cmd.Stdout, cmd.Stderr = &d.Output, &d.Output
	Check(t, cmd.Start())
	d.Process = cmd.Process
	d.code = sync.OnceValue(func() int {
		_ = cmd.Wait()
		return cmd.ProcessState.ExitCode()
	})
	t.Cleanup(func() {
		_ = d.Kill()
		d.ExitCode()
	})
	return d
}

// ExitCode waits for the program to end.
func (d *Daemon) ExitCode() int {
	d.t.Helper()
	return Receive(d.t, "the program's end", Go(d.code))
}

// AwaitOutput waits for the output to match, and returns the pattern's last group.
func (d *Daemon) AwaitOutput(pattern string) string {
	d.t.Helper()
	var match []string
	expression := regexp.MustCompile(pattern)
	Await(d.t, "the output", pattern, func() string {
		output := d.Output.String()
		if match = expression.FindStringSubmatch(output); match != nil {
			return pattern
		}
		return output
	})
	return match[len(match)-1]
}

// Proxy is a running "pgslots proxy".
type Proxy struct {
	*Daemon
	Address string
}

// StartProxy starts a proxy in front of the server that dsn names.
func StartProxy(t T, dsn string, flags ...string) Proxy {
	t.Helper()
	d := Start(t, CLI(t, nil, append([]string{"proxy", "--listen", "127.0.0.1:0", "--upstream", Address(t, dsn)}, flags...)...))
	return Proxy{Daemon: d, Address: d.AwaitOutput(`msg=listening address=(\S+) `)}
}

// Address is the HOST:PORT in a connection string.
func Address(t T, dsn string) string {
	t.Helper()
	config := Config(t, dsn)
	return net.JoinHostPort(config.Host, strconv.Itoa(int(config.Port)))
}

// Via is a connection string with the same login as dsn, at another address. Settings can be appended as " key=value".
func Via(t T, address, dsn string) string {
	t.Helper()
	config := Config(t, dsn)
	host, port, err := net.SplitHostPort(address)
	Check(t, err)
	return "host=" + host + " port=" + port + " dbname=" + config.Database + " user=" + config.User + " password=" + config.Password
}

// Scrape reads the metrics that the program serves.
func (d *Daemon) Scrape() string {
	d.t.Helper()
	request, err := http.NewRequestWithContext(context.Background(), http.MethodGet, d.AwaitOutput(`url=(\S+/metrics)`), nil)
	Check(d.t, err)
	response, err := http.DefaultClient.Do(request)
	Check(d.t, err)
	body, err := io.ReadAll(response.Body)
	Check(d.t, errors.Join(err, response.Body.Close()))
	Equal(d.t, string(body), response.StatusCode, http.StatusOK)
	return string(body)
}
