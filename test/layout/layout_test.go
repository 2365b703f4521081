// Package layout_test forbids the imports that the source's layout rules out.
package layout_test

import (
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const (
	module = "github.com/switchyard-proxy/switchyard/"
	root   = "../.."
)

// patterns are import paths, without this module's prefix, separated by spaces.
// One that ends in /... also matches the packages below it.
type patterns string

// rule keeps packages from depending on others, directly or not. It does not cover their tests.
type rule struct {
	name              string
	packages, mustNot patterns
	// except are neither checked nor followed.
	except patterns
}

var rules = []rule{
	{
		name:     "the control plane's core uses no API client",
		packages: "internal/objects controlplane/internal/store controlplane/internal/manifests internal/view controlplane/internal/feed controlplane/internal/fleet controlplane/internal/explain controlplane/internal/barrier controlplane/internal/drain controlplane/internal/guard",
		mustNot:  "k8s.io/client-go/...",
	},
	{
		name:     "the control plane's pipeline runs one way",
		packages: "internal/objects controlplane/internal/store controlplane/internal/watch controlplane/internal/manifests",
		mustNot:  "internal/view controlplane/internal/feed controlplane/internal/fleet controlplane/internal/streams",
	},
	{
		name:     "the agent links no API client",
		packages: "cmd/switchyard-agent dataplane",
		mustNot:  "k8s.io/client-go/...",
	},
	{
		name:     "the agent's loop knows no agent, mode or kernel package",
		packages: "dataplane/internal/reconcile dataplane/internal/desired",
		mustNot: "dataplane dataplane/internal/modes dataplane/internal/iptables/... dataplane/internal/xtables dataplane/internal/ipvs/... " +
			"dataplane/internal/nftables/... dataplane/internal/conntrack dataplane/internal/nfnetlink dataplane/internal/host",
	},
	{
		name:     "the control plane does not know the agent",
		packages: "controlplane/... cmd/switchyard-controlplane",
		mustNot:  "dataplane/...",
	},
	{
		name:     "the agent does not know the control plane",
		packages: "dataplane/... cmd/switchyard-agent",
		mustNot:  "controlplane/...",
		except:   "dataplane/internal/backend/backendtest",
	},
	{
		name:     "what the planes share knows neither",
		packages: "proto/... internal/...",
		mustNot:  "controlplane/... dataplane/...",
		except:   "internal/demo",
	},
	{
		name:     "the planes share nothing but proto and internal",
		packages: "controlplane/... dataplane/...",
		mustNot:  "cmd/... bench/... internal/demo internal/cli/...",
	},
	{
		name:     "the product uses no test code",
		packages: "cmd/... controlplane/... dataplane/... internal/... proto/...",
		mustNot:  "test/... dataplane/internal/backend/backendtest",
		except:   "internal/demo",
	},
}

func TestImportsFollowTheLayout(t *testing.T) {
	imports := listImports(t)
	all := slices.Sorted(maps.Keys(imports))
	for _, r := range rules {
		t.Run(r.name, func(t *testing.T) {
			for pattern := range strings.FieldsSeq(string(r.packages + " " + r.mustNot + " " + r.except)) {
				if !slices.ContainsFunc(all, patterns(pattern).match) {
					t.Errorf("the rule names %s, and there is no such package", pattern)
				}
			}
			for _, name := range all {
				if !r.packages.match(name) || r.mustNot.match(name) {
					continue
				}
				if chain := r.violation(imports, name, map[string]bool{}); chain != nil {
					t.Error(strings.Join(chain, " imports "))
				}
			}
		})
	}
}

func (p patterns) match(name string) bool {
	return slices.ContainsFunc(strings.Fields(string(p)), func(pattern string) bool {
		parent, below := strings.CutSuffix(pattern, "/...")
		return name == parent || (below && strings.HasPrefix(name, parent+"/"))
	})
}

// violation returns a chain of imports from a package to a forbidden one, or nil.
func (r rule) violation(imports map[string][]string, name string, visited map[string]bool) []string {
	if visited[name] || r.except.match(name) {
		return nil
	}
	visited[name] = true
	if r.mustNot.match(name) {
		return []string{name}
	}
	for _, next := range imports[name] {
		if chain := r.violation(imports, next, visited); chain != nil {
			return append([]string{name}, chain...)
		}
	}
	return nil
}

// listImports returns the imports of the module's packages and of all that they use, as built for Linux.
func listImports(t *testing.T) map[string][]string {
	// Go's test cache does not see what another program reads, so this reads every folder too.
	if err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && path != root && strings.HasPrefix(entry.Name(), ".") {
			return filepath.SkipDir
		}
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	list := exec.CommandContext(t.Context(), "go", "list", "-deps", "-tags=integration", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...")
	list.Dir, list.Env, list.Stderr = root, append(os.Environ(), "GOOS=linux"), t.Output()
	out, err := list.Output()
	if err != nil {
		t.Fatalf("go list: %v", err)
	}
	imports := map[string][]string{}
	for line := range strings.Lines(strings.ReplaceAll(string(out), module, "")) {
		names := strings.Fields(line)
		imports[names[0]] = names[1:]
	}
	return imports
}
