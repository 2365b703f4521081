package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// column is one measurement, in a table that has a row for each figure.
type column struct {
	title   string
	figures figures
}

// print writes Markdown tables that also line up as plain text.
func (r *results) print(w io.Writer) {
	fmt.Fprintf(w, "\n%s\n", strings.Join(slices.Insert(slices.Clone(r.Included), 0, r.origin()), "\n"))
	for _, workload := range r.workloads() {
		printNodes(w, workload, r.nodesOf(workload))
	}
	var inNFTables, inIPVS, fleets, views []column
	for _, n := range r.Nodes {
		if n.Contender == nftables {
			inNFTables = append(inNFTables, column{n.Workload, n.Figures})
		} else if n.Contender.Mode == proxy.IPVS {
			inIPVS = append(inIPVS, column{n.Contender.String(), n.Figures})
		}
	}
	for _, f := range r.Fleets {
		fleets = append(fleets, column{fleetTitle(f.Workload, f.Agents), f.Figures})
	}
	for _, v := range r.Views {
		views = append(views, column{fmt.Sprintf("%d Nodes, %d with agents", v.Nodes, v.Agents), v.Figures})
	}
	printColumns(w, "Switchyard nftables", readerFigures, inNFTables)
	printColumns(w, "CPU in nftables mode", append(kindNames(), explainOne, nodeAddressChange, nodeZoneChange, ofHundreds.name, ofThousands.name), inNFTables)
	printColumns(w, "one sync", kindNames(), inIPVS)
	printColumns(w, "one replica", fleetFigures, fleets)
	printColumns(w, "the fleet view", []figure{statusTime, overviewTime}, views)
	if verdicts := judge(r.byTitle()); len(verdicts) > 0 {
		printTable(w, slices.Insert(verdicts, 0, []string{"target", "wanted", "measured", "verdict"}))
	}
}

func printNodes(w io.Writer, workload string, nodes []nodeResult) {
	names, rows := figuresOf(nodes), [][]string{{workload}}
	for _, name := range names {
		rows[0] = append(rows[0], string(name))
	}
	for _, node := range nodes {
		row := []string{node.Contender.String()}
		for _, name := range names {
			row = append(row, node.Figures.text(name))
		}
		rows = append(rows, row)
	}
	printTable(w, rows)
}

// printColumns leaves out the figures that no column has.
func printColumns(w io.Writer, corner string, names []figure, columns []column) {
	rows := [][]string{{corner}}
	for _, c := range columns {
		rows[0] = append(rows[0], c.title)
	}
	for _, name := range names {
		row := make([]string, 1+len(columns))
		for i, c := range columns {
			if m, measured := c.figures[name]; measured {
				row[0], row[i+1] = string(name), name.format(m)
			}
		}
		if row[0] != "" {
			rows = append(rows, row)
		}
	}
	if len(rows) > 1 {
		printTable(w, rows)
	}
}

func printTable(w io.Writer, rows [][]string) {
	table := tabwriter.NewWriter(w, 0, 0, 1, ' ', 0)
	fmt.Fprintln(table)
	for _, row := range slices.Insert(rows, 1, slices.Repeat([]string{"---"}, len(rows[0]))) {
		fmt.Fprintf(table, "| %s\t|\n", strings.Join(row, "\t| "))
	}
	_ = table.Flush()
}
