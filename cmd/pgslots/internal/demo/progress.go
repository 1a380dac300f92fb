package demo

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// progress is a bar on a terminal, and a line every two seconds elsewhere.
type progress struct {
	out      io.Writer
	title    string
	bar      *progressbar.ProgressBar
	nextLine time.Duration
}

func newProgress(out io.Writer, title string, total time.Duration) *progress {
	p := &progress{out: out, title: title}
	if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		p.bar = progressbar.NewOptions64(total.Milliseconds(), progressbar.OptionSetWriter(out),
			progressbar.OptionSetWidth(12), progressbar.OptionSetPredictTime(false), progressbar.OptionSetElapsedTime(false))
	}
	return p
}

func (p *progress) show(elapsed time.Duration, active, finished int) {
	text := fmt.Sprintf("%s: %2d reports active, %3d finished", p.title, active, finished)
	if p.bar != nil {
		p.bar.Describe(text)
		_ = p.bar.Set64(min(elapsed.Milliseconds(), p.bar.GetMax64()))
	} else if elapsed >= p.nextLine {
		p.nextLine += 2 * time.Second
		_, _ = fmt.Fprintln(p.out, text)
	}
}

func (p *progress) end() {
	if p.bar != nil {
		_, _ = fmt.Fprintln(p.out)
	}
}
