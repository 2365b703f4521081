package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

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
	Views    []viewResult  `json:"fleetViews,omitempty"`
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

type viewResult struct {
	Nodes   int     `json:"nodes"`
	Agents  int     `json:"simulatedAgents"`
	Figures figures `json:"figures"`
}

// byTitle returns the figures of each measurement that was run.
func (r *results) byTitle() map[string]figures {
	all := map[string]figures{}
	for _, n := range r.Nodes {
		all[nodeTitle(n.Workload, n.Contender)] = n.Figures
	}
	for _, f := range r.Fleets {
		all[fleetTitle(f.Workload, f.Agents)] = f.Figures
	}
	for _, v := range r.Views {
		all[fleetView{v.Nodes, v.Agents}.title()] = v.Figures
	}
	return all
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
	r.Nodes, r.Fleets, r.Views = append(r.Nodes, other.Nodes...), append(r.Fleets, other.Fleets...), append(r.Views, other.Views...)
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
