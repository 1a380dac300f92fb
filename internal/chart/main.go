// Command chart draws, as SVG, the tables of rates in the Markdown on its standard input.
package main

import (
	"errors"
	"fmt"
	"html"
	"io"
	"log"
	"os"
	"strings"
)

// heading marks the tables whose ratios are better when higher, and so can share an axis.
const heading = "| Share of the peer's rate |"

const (
	labelWidth = 430
	rowHeight  = 26
	top        = 44
	// unit is the width of a ratio of 1.
	unit = 260
)

type bar struct {
	work                      string
	median, low, high, target float64
}

func main() {
	page, err := io.ReadAll(os.Stdin)
	if err != nil {
		log.Fatal(err)
	}
	bars, err := read(string(page))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(draw(bars))
}

// read leaves out the rows that have no target.
func read(page string) (bars []bar, err error) {
	inTable := false
	for line := range strings.Lines(page) {
		cells := strings.Split(line, "|")
		switch {
		case strings.Contains(line, heading):
			inTable = true
		case len(cells) != 7:
			inTable = false
		case inTable && strings.Trim(cells[5], "- ") != "":
			b := bar{work: strings.ReplaceAll(strings.TrimSpace(cells[1]), "`", "")}
			if _, err := fmt.Sscanf(cells[4]+cells[5], "%g (%g to %g) %g", &b.median, &b.low, &b.high, &b.target); err != nil {
				return nil, fmt.Errorf("%s: want a ratio as 0.9 (0.8 to 1), and a target: %w", b.work, err)
			}
			bars = append(bars, b)
		}
	}
	if bars == nil {
		return nil, errors.New("no table has the column " + heading)
	}
	return bars, nil
}

func draw(bars []bar) string {
	x := func(ratio float64) float64 { return labelWidth + ratio*unit }
	widest := 1.0
	for _, b := range bars {
		widest = max(widest, b.high, b.target)
	}
	width, bottom := x(widest)+50, top+len(bars)*rowHeight
	svg := fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%.0f" height="%d" font-family="sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="white"/>
<text x="10" y="20" font-weight="bold">Share of the peer's rate: median and range. A diamond is the target; orange misses it.</text>
<path d="M%.0f %d V%d" stroke="#999" stroke-dasharray="3"/><text x="%.0[3]f" y="%[6]d" text-anchor="middle">the peer</text>
`, width, bottom+26, x(1), top-8, bottom, bottom+16)
	for i, b := range bars {
		y, colour := top+i*rowHeight+rowHeight/2, "#4c8bc4"
		if b.median < b.target {
			colour = "#e8a04a"
		}
		svg = fmt.Appendf(svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`, labelWidth-8, y+4, html.EscapeString(b.work))
		svg = fmt.Appendf(svg, `<path d="M%d %d H%.0f" stroke="%s" stroke-width="16"/>`, labelWidth, y, x(b.median), colour)
		svg = fmt.Appendf(svg, `<path d="M%.0f %d H%.0f" stroke="#333"/><path d="M%.0f %d l5 5 -5 5 -5 -5z"/>`, x(b.low), y, x(b.high), x(b.target), y-5)
		svg = fmt.Appendf(svg, "<text x=\"%.0f\" y=\"%d\">%.2f</text>\n", width-38, y+4, b.median)
	}
	return string(svg) + "</svg>\n"
}
