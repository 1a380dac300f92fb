package main

import (
	"os"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestTheChartShowsTheManualsFigures(t *testing.T) {
	page, err := os.ReadFile("../../docs/performance.md")
	h.Check(t, err)
	chart, err := os.ReadFile("../../docs/performance.svg")
	h.Check(t, err)
	bars, err := read(string(page))
	h.Check(t, err)
	h.Equal(t, `the chart is current ("make chart" draws it)`, draw(bars) == string(chart), true)
}
