package backendtest

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

// sizesVariable holds the numbers of Services to measure, separated by commas.
const sizesVariable = "SWITCHYARD_BENCH_SERVICES"

const endpointsPerService = 10

// Benchmark measures a Backend with IPv4 Services of ten endpoints: 1,000 and
// 10,000 of them, or as many as SWITCHYARD_BENCH_SERVICES lists ("100,500").
func Benchmark(b *testing.B, s Subject) {
	for size := range strings.SplitSeq(cmp.Or(os.Getenv(sizesVariable), "1000,10000"), ",") {
		count, err := strconv.Atoi(size)
		if err != nil || count < 1 {
			b.Fatalf("%s: %q is not a number of Services", sizesVariable, size)
		}
		b.Run(fmt.Sprint("services=", count), func(b *testing.B) { s.measure(b, Uniform(state.IPv4, count, endpointsPerService)) })
	}
}

// measure loads the Services once for all that is measured on a loaded kernel,
// since under emulation a load takes minutes.
func (s Subject) measure(parent *testing.B, services []*state.Service) {
	parent.Run("FullLoad", func(b *testing.B) { Inside(b, func() { s.fullLoad(b, services) }) })

	ns, err := netns.New()
	check(parent, "making a namespace", err)
	parent.Cleanup(func() { _ = ns.Close() })
	l := &load{services: services}
	run := func(name string, measure func(*testing.B)) {
		parent.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			check(b, "entering the namespace", ns.Do(func() error {
				if l.backend == nil {
					l.backend, _ = s.Start(parent, Node(state.IPv4), services)
					// IPVS lists the node's addresses once after binding many, which is part of the load.
					check(b, "Commit", l.backend.Commit(b.Context()))
				}
				measure(b)
				return nil
			}))
		})
	}
	run("ReplaceEndpoint", l.edits(func(old []netip.AddrPort, fresh netip.AddrPort) []netip.AddrPort {
		return append(slices.Clone(old[1:]), fresh)
	}))
	run("ChangeEndpointCount", l.edits(func(old []netip.AddrPort, fresh netip.AddrPort) []netip.AddrPort {
		if len(old) == endpointsPerService {
			return old[1:]
		}
		return append(slices.Clone(old), fresh)
	}))
	// Coming last, this also checks what the edits wrote.
	run("ReadBack", func(b *testing.B) {
		for b.Loop() {
			ExpectInSync(b, l.backend, "at rest")
		}
	})
}

func (s Subject) fullLoad(b *testing.B, services []*state.Service) {
	for b.Loop() {
		loaded, _ := s.Start(b, Node(state.IPv4), services)
		b.StopTimer()
		check(b, "Close", loaded.Close())
		check(b, "Remove", s.Remove(b.Context(), state.IPv4))
		b.StartTimer()
	}
}

// load is a Backend and what it holds.
type load struct {
	backend  backend.Backend
	services []*state.Service
	edited   int
}

// edits measures a Stage and a Commit of one Service. Each Service is edited
// twice running, so that endpoints both leave and join.
func (l *load) edits(edit func(old []netip.AddrPort, fresh netip.AddrPort) []netip.AddrPort) func(*testing.B) {
	return func(b *testing.B) {
		node := Node(state.IPv4)
		for b.Loop() {
			i := l.edited / 2 * 7919 % len(l.services)
			old := l.services[i]
			l.services[i] = WithEndpoints(old, edit(old.Ports[0].Cluster.Slice(), SpareEndpoint(state.IPv4, l.edited))...)
			l.edited++
			l.backend.Stage(node, []backend.Change{{Old: old, New: l.services[i]}})
			check(b, "Commit", l.backend.Commit(b.Context()))
		}
	}
}
