package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

// results is the content of results.json.
type results struct {
	Seed    uint64 `json:"seed"`
	Machine string `json:"machine"`
	// Included says where the results of other runs came from.
	Included []string      `json:"included,omitempty"`
	Nodes    []nodeResult  `json:"nodes"`
	Fleets   []fleetResult `json:"fleets"`
}

type nodeResult struct {
	Workload  string    `json:"workload"`
	Contender contender `json:"contender"`
	Figures   figures   `json:"figures"`
}

type fleetResult struct {
	Workload string  `json:"workload"`
	Agents   int     `json:"simulatedAgents"`
	Figures  figures `json:"figures"`
}

func newResults(seed uint64) *results {
	var system unix.Utsname
	_ = unix.Uname(&system)
	facts := []string{fmt.Sprintf("%d x %s", runtime.NumCPU(), processor()), "Linux " + unix.ByteSliceToString(system.Release[:])}
	kubeProxy, _ := lab.FindKubernetesProgram("kube-proxy")
	for _, program := range []string{kubeProxy, "iptables", "nft"} {
		if version, err := exec.Command(program, "--version").Output(); err == nil {
			words := strings.Fields(string(version))
			facts = append(facts, strings.Join(words[:min(len(words), 2)], " "))
		}
	}
	return &results{Seed: seed, Machine: strings.Join(facts, ", ")}
}

func processor() string {
	info, _ := os.ReadFile("/proc/cpuinfo")
	if match := regexp.MustCompile(`(?m)^model name\s*: (.*)$`).FindSubmatch(info); match != nil {
		return string(match[1])
	}
	return runtime.GOARCH
}

func (r *results) origin() string { return fmt.Sprintf("Seed %d, on %s.", r.Seed, r.Machine) }

func (r *results) include(path string) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var other results
	if err := json.Unmarshal(content, &other); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	r.Included = append(append(r.Included, other.Included...), strings.Join(other.workloads(), ", ")+": "+other.origin())
	r.Nodes, r.Fleets = append(r.Nodes, other.Nodes...), append(r.Fleets, other.Fleets...)
	return nil
}

func (r *results) save(dir string) error {
	content, err := json.MarshalIndent(r, "", "  ")
	if err := errors.Join(err, os.MkdirAll(dir, 0o755)); err != nil {
		return err
	}
	err = os.WriteFile(filepath.Join(dir, "results.json"), append(content, '\n'), 0o644)
	for _, workload := range r.workloads() {
		name := strings.ToLower(strings.NewReplacer(", ", "-", " ", "-").Replace(workload)) + ".svg"
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), chart(workload, nodePanels(r.nodesOf(workload))), 0o644))
	}
	if len(r.Fleets) > 0 {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, "fleet.svg"), chart("One replica and simulated agents", fleetPanels(r.Fleets)), 0o644))
	}
	return err
}

func (r *results) workloads() (names []string) {
	for _, node := range r.Nodes {
		if !slices.Contains(names, node.Workload) {
			names = append(names, node.Workload)
		}
	}
	return names
}

func (r *results) nodesOf(workload string) []nodeResult {
	return slices.DeleteFunc(slices.Clone(r.Nodes), func(n nodeResult) bool { return n.Workload != workload })
}

// figuresOf leaves out those that none of the nodes has.
func figuresOf(nodes []nodeResult) []figure {
	return slices.DeleteFunc(slices.Clone(nodeFigures), func(name figure) bool {
		return !slices.ContainsFunc(nodes, func(n nodeResult) bool { return n.Figures[name] != measurement{} })
	})
}

// print writes Markdown tables that also line up as plain text.
func (r *results) print(w io.Writer) {
	fmt.Fprintf(w, "\n%s\n", strings.Join(slices.Insert(slices.Clone(r.Included), 0, r.origin()), "\n"))
	for _, workload := range r.workloads() {
		nodes, rows := r.nodesOf(workload), [][]string{{workload}}
		names := figuresOf(nodes)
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
	rows := [][]string{{"one replica"}}
	for _, name := range fleetFigures {
		rows = append(rows, []string{string(name)})
	}
	for _, fleet := range r.Fleets {
		rows[0] = append(rows[0], fmt.Sprintf("%d simulated agents, %s", fleet.Agents, fleet.Workload))
		for i, name := range fleetFigures {
			rows[i+1] = append(rows[i+1], fleet.Figures.text(name))
		}
	}
	if len(r.Fleets) > 0 {
		printTable(w, rows)
		fmt.Fprintln(w, "\nPropagation includes the API write, and a broadcast has none. Watches and broadcasts get one change at a time.")
	}
	if verdicts := r.judge(); len(verdicts) > 0 {
		printTable(w, slices.Insert(verdicts, 0, []string{"target", "at", "wanted", "measured", "verdict"}))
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
