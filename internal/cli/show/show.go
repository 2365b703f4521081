// Package show turns the control plane's answers into text, JSON and YAML. It
// asks nothing of anyone, and lets no control character from an answer through.
package show

import (
	"bufio"
	"fmt"
	"io"
	"regexp"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
)

// Printer writes answers in one format.
type Printer struct {
	Out    io.Writer
	Format Format
	Colour bool
}

// render writes a message as data, or else hands a harmless copy of it to text.
func render[M proto.Message](p Printer, message M, text func(*page, M)) error {
	if p.Format != Table {
		return p.Format.encode(p.Out, message)
	}
	page := &page{out: bufio.NewWriter(p.Out), colour: p.Colour}
	text(page, scrubbed(message))
	return page.out.Flush()
}

// page is text on its way to a person.
type page struct {
	out    *bufio.Writer
	colour bool
}

// tone is an ANSI style. It only ever repeats what the words say.
type tone string

const (
	good    tone = "32"
	doubt   tone = "33"
	bad     tone = "31"
	heading tone = "1"
	faint   tone = "2"
)

var styles = regexp.MustCompile("\x1b\\[[0-9]+m")

func (p *page) paint(t tone, text string) string {
	if !p.colour {
		return text
	}
	return "\x1b[" + string(t) + "m" + text + "\x1b[0m"
}

func (p *page) line(format string, args ...any) { fmt.Fprintf(p.out, format+"\n", args...) }

// table aligns rows. Unlike text/tabwriter, it gives styles no width.
func (p *page) table(indent string, rows [][]string) {
	width := func(cell string) int { return utf8.RuneCountInString(styles.ReplaceAllString(cell, "")) }
	widths := map[int]int{}
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], width(cell))
		}
	}
	for _, row := range rows {
		var line strings.Builder
		for i, cell := range row {
			line.WriteString(cell + strings.Repeat(" ", widths[i]-width(cell)+2))
		}
		p.line("%s%s", indent, strings.TrimRight(line.String(), " "))
	}
}

func (p *page) header(names ...string) []string {
	for i, name := range names {
		names[i] = p.paint(faint, name)
	}
	return names
}
