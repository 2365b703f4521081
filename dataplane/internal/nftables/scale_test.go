//go:build integration

package nftables

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// In a user namespace, a socket's buffers cannot be forced past the host's limit.
func TestLargeLoadsInAUserNamespace(t *testing.T) {
	const variable = "SWITCHYARD_TEST_USER_NAMESPACE"
	if os.Getenv(variable) == "" {
		self, err := os.Executable()
		must(t, err)
		cmd := exec.CommandContext(t.Context(), self, "-test.run=^"+t.Name()+"$", "-test.v")
		cmd.Env = append(os.Environ(), variable+"=1")
		root := []syscall.SysProcIDMap{{Size: 1}}
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER, UidMappings: root, GidMappings: root}
		if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()) {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	inEachFamily(t, func(t *testing.T, family state.Family) {
		node, huge, pinned := backendtest.Node(family), withSpares(backendtest.Victim(family), 0, 5000), withSpares(fixture(family, 10_000), 0, 5000)
		pinned.Affinity = time.Hour
		services := append(backendtest.Uniform(family, 10_000, 10), huge, pinned)
		b, _ := subject.Start(t, node, services)
		backendtest.ExpectInSync(t, b, "after the load")

		walled := withRanges(huge, maxAdmissions+1)
		b.Stage(node, []backend.Change{{Old: huge, New: walled}})
		refusal, _ := errors.AsType[backend.Refusal](b.Commit(t.Context()))
		if len(refusal) != 1 || !strings.Contains(fmt.Sprint(refusal[huge.Name]), "200001 source ranges") {
			t.Fatalf("want only %s refused for its size, got %#v", huge.Name, refusal)
		}
		b.Stage(node, []backend.Change{{Old: walled, New: withRanges(huge, 1000)}})
		must(t, b.Commit(t.Context()))
		backendtest.ExpectInSync(t, b, "with fewer ranges")
	})
}

func withRanges(service *state.Service, count int) *state.Service {
	changed := backendtest.WithEndpoints(service, service.Ports[0].Cluster.Slice()...)
	changed.LoadBalancerIPs, changed.Restricted = []netip.Addr{service.ClusterIP.Next()}, true
	addr := service.ClusterIP
	for range count {
		addr = addr.Next()
		changed.SourceRanges = append(changed.SourceRanges, netip.PrefixFrom(addr, addr.BitLen()))
	}
	changed.Ports[0].Frontends = slices.Collect(changed.Frontends(state.PortSpec{Protocol: state.TCP, Port: 80}))
	return changed
}

// writes is what the kernel announces of the transactions that it applied.
type writes struct{ transactions, elements, rules, others int }

func writesDuring(t *testing.T, f func()) (w writes) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER)
	must(t, err)
	defer unix.Close(fd)
	must(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 1<<22))
	must(t, unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: 1 << (unix.NFNLGRP_NFTABLES - 1)}))
	f()
	for buffer := make([]byte, 1<<16); ; {
		n, err := unix.Read(fd, buffer)
		if errors.Is(err, unix.EAGAIN) {
			return w
		}
		must(t, err)
		messages, err := syscall.ParseNetlinkMessage(buffer[:n])
		must(t, err)
		for _, m := range messages {
			switch m.Header.Type & 0xff {
			case unix.NFT_MSG_NEWGEN:
				w.transactions++
			case unix.NFT_MSG_NEWSETELEM, unix.NFT_MSG_DELSETELEM:
				w.elements++
			case unix.NFT_MSG_NEWRULE, unix.NFT_MSG_DELRULE:
				w.rules++
			default:
				w.others++
			}
		}
	}
}

func TestAChangeWritesOnlyWhatChanged(t *testing.T) {
	inEachFamily(t, func(t *testing.T, family state.Family) {
		node, service := backendtest.Node(family), withSpares(backendtest.Victim(family), 0, 5000)
		b, _ := subject.Start(t, node, []*state.Service{service})
		change := func(first, count int) writes {
			return writesDuring(t, func() {
				old := service
				service = withSpares(old, first, count)
				b.Stage(node, []backend.Change{{Old: old, New: service}})
				must(t, b.Commit(t.Context()))
			})
		}
		restart := func() writes {
			return writesDuring(t, func() { b, _ = subject.Start(t, node, []*state.Service{service}) })
		}
		expect := func(what string, got writes, elements int) {
			t.Helper()
			if want := (writes{transactions: min(elements, 1), elements: elements}); got != want {
				t.Errorf("%s wrote %+v, want %+v", what, got, want)
			}
		}
		expect("no change", change(0, 5000), 0)
		expect("adding an endpoint", change(0, 5001), 1)
		// The first 16, 256 and 4,096 are also in smaller maps, where each of these changes replaces one.
		const inSmaller = 3 * 2
		expect("replacing the first", change(1, 5001), 2+inSmaller)
		expect("removing one, so that the last slot's moves", change(2, 5000), 3+inSmaller)
		expect("a restart", restart(), 0)
		expect("replacing one after a restart", change(3, 5000), 2+inSmaller)
		service = withSpares(service, 4, 5000)
		expect("a restart that missed a replacement", restart(), 2+inSmaller)

		old := service
		service = withSpares(old, 4, 5000)
		service.Affinity = time.Hour
		b.Stage(node, []backend.Change{{Old: old, New: service}})
		must(t, b.Commit(t.Context()))
		expect("a restart with affinity", restart(), 0)
		expect("replacing an endpoint under affinity, with its ID and its slot", change(5, 5000), 2+inSmaller+2+2)
		backendtest.ExpectInSync(t, b, "at the end")
	})
}

// A rule or a verdict would make the kernel check the whole table.
func TestAServiceOfAKindThatTheNodeHasWritesOnlyElements(t *testing.T) {
	inEachFamily(t, func(t *testing.T, family state.Family) {
		demanding := func(n, endpoints int) *state.Service {
			service := withRanges(withSpares(fixture(family, 10*n), 0, endpoints), 5)
			service.Affinity = time.Hour
			return service
		}
		node := backendtest.Node(family)
		b, _ := subject.Start(t, node, []*state.Service{demanding(1, 10), demanding(2, 17)})
		var old *state.Service
		for _, next := range []*state.Service{demanding(3, 10), demanding(3, 17), withSpares(fixture(family, 30), 0, 300), nil} {
			got := writesDuring(t, func() {
				b.Stage(node, []backend.Change{{Old: old, New: next}})
				must(t, b.Commit(t.Context()))
			})
			if old = next; got.elements == 0 || got.rules+got.others > 0 {
				t.Errorf("%v wrote %+v", next, got)
			}
		}
	})
}

// BenchmarkReplaceEndpoint has the cases that the shared benchmarks lack.
func BenchmarkReplaceEndpoint(b *testing.B) {
	for _, c := range []struct {
		services, endpoints int
		affinity            time.Duration
	}{{1, 5000, 0}, {1, 5000, time.Hour}, {100, 10, time.Hour}, {1000, 10, time.Hour}, {10_000, 10, time.Hour}} {
		b.Run(fmt.Sprintf("services=%d/endpoints=%d/affinity=%t", c.services, c.endpoints, c.affinity > 0), func(b *testing.B) {
			backendtest.Inside(b, func() {
				node, services := backendtest.Node(state.IPv4), backendtest.Uniform(state.IPv4, c.services, c.endpoints)
				for _, service := range services {
					service.Affinity = c.affinity
				}
				versions := [2]*state.Service{withSpares(services[0], 0, c.endpoints), withSpares(services[0], 1, c.endpoints)}
				services[0] = versions[0]
				start := time.Now()
				loaded, _ := subject.Start(b, node, services)
				load := time.Since(start)
				for n := 0; b.Loop(); n++ {
					loaded.Stage(node, []backend.Change{{Old: versions[n%2], New: versions[1-n%2]}})
					must(b, loaded.Commit(b.Context()))
				}
				start = time.Now()
				backendtest.ExpectInSync(b, loaded, "after the edits")
				b.ReportMetric(time.Since(start).Seconds(), "readback-s")
				b.ReportMetric(load.Seconds(), "load-s")
			})
		})
	}
}

// BenchmarkRead reads one Service of a million endpoints, counted once for each port.
func BenchmarkRead(b *testing.B) {
	service := withSpares(backendtest.Victim(state.IPv4), 0, 10_000)
	for number := range uint16(99) {
		port := service.Ports[0]
		port.Name, port.Frontends = fmt.Sprint(number), slices.Collect(service.Frontends(state.PortSpec{Protocol: state.TCP, Port: 1000 + number}))
		service.Ports = append(service.Ports, port)
	}
	backendtest.Inside(b, func() {
		loaded, _ := subject.Start(b, backendtest.Node(state.IPv4), []*state.Service{service})
		for b.Loop() {
			if found, err := loaded.Inspect(b.Context(), backend.NewLock(), service); len(found) > 0 || err != nil {
				b.Fatal(found, err)
			}
		}
	})
}
