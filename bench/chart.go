package main

import (
	"bytes"
	"fmt"
	"html"
)

// A chart has panels of bars, in two columns.
const (
	panelWidth = 480
	labelWidth = 235
	barWidth   = 160
	rowHeight  = 18
	margin     = 16
)

type panel struct {
	title string
	bars  []bar
}

// bar shows one of some figures. Those that are not Switchyard's are grey.
type bar struct {
	label   string
	figures figures
	figure  figure
	peer    bool
}

func nodePanels(nodes []nodeResult) (panels []panel) {
	for _, name := range figuresOf(nodes) {
		p := panel{title: string(name)}
		for _, node := range nodes {
			p.bars = append(p.bars, bar{node.Contender.String(), node.Figures, name, node.Contender.Peer})
		}
		panels = append(panels, p)
	}
	return panels
}

func fleetPanels(fleets []fleetResult) []panel {
	cpu, p99 := panel{title: "CPU per change delivered"}, panel{title: string(propagationP99)}
	for _, f := range fleets {
		label := fmt.Sprintf("%d agents, %s", f.Agents, f.Workload)
		cpu.bars = append(cpu.bars, bar{label, f.Figures, deliveryCPU, false}, bar{"as many direct watches", f.Figures, watchCPU, true})
		p99.bars = append(p99.bars, bar{label, f.Figures, propagationP99, false}, bar{"a bare broadcast to as many", f.Figures, broadcastP99, true})
	}
	return []panel{cpu, p99}
}

// chart draws panels of equal height as SVG. The scales are linear, and start at zero.
func chart(title string, panels []panel) []byte {
	panelHeight := (len(panels[0].bars) + 2) * rowHeight
	var svg bytes.Buffer
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">`+"\n",
		2*panelWidth+2*margin, (len(panels)+1)/2*panelHeight+3*margin)
	fmt.Fprintf(&svg, `<rect width="100%%" height="100%%" fill="#fff"/><text x="%d" y="%d" font-size="16" font-weight="bold">%s (lower is better)</text>`+"\n",
		margin, margin+8, html.EscapeString(title))
	for i, p := range panels {
		p.draw(&svg, margin+i%2*panelWidth, 3*margin+8+i/2*panelHeight)
	}
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}

func (p panel) draw(svg *bytes.Buffer, x, y int) {
	fmt.Fprintf(svg, `<text x="%d" y="%d" font-weight="bold">%s</text>`+"\n", x, y, html.EscapeString(p.title))
	var most float64
	for _, b := range p.bars {
		most = max(most, b.figures[b.figure].Value)
	}
	for _, b := range p.bars {
		y += rowHeight
		length, colour := 0.0, map[bool]string{false: "#1a7f64", true: "#9aa3ad"}[b.peer]
		if value := b.figures[b.figure].Value; value > 0 {
			length = max(barWidth*value/most, 1)
		}
		fmt.Fprintf(svg, `<text x="%d" y="%d">%s</text><rect x="%d" y="%d" width="%.1f" height="12" fill="%s"/><text x="%.1f" y="%[2]d">%[9]s</text>`+"\n",
			x, y, html.EscapeString(b.label), x+labelWidth, y-10, length, colour, float64(x+labelWidth+5)+length, b.figures.text(b.figure))
	}
}
