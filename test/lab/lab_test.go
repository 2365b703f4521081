//go:build integration

package lab_test

import (
	"context"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

const (
	port    = 8080
	silence = 200 * time.Millisecond
)

func TestMain(m *testing.M) {
	runDoomedLabIfAsked()
	netns.Main(m)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// must unwraps the result of a set-up step that no test is about.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newLab(t *testing.T) *lab.Lab {
	l := must(lab.New())
	t.Cleanup(func() { check(t, l.Close()) })
	return l
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), lab.AnswerTimeout)
	defer cancel()
	err := lab.Poll(ctx, func() error {
		if !holds() {
			return io.ErrNoProgress
		}
		return nil
	})
	if err != nil {
		t.Fatalf("gave up waiting until %s", what)
	}
}

// targets returns a port at the addresses, by both protocols and families.
func targets(addresses lab.Addrs, port uint16) (all []lab.Target) {
	for _, address := range addresses {
		all = append(all, lab.TCP.To(address, port), lab.UDP.To(address, port))
	}
	return all
}

func wantReached(t *testing.T, from *lab.Host, target lab.Target, server *lab.Host, source lab.Addrs) {
	t.Helper()
	got := from.Probe(target, lab.AnswerTimeout)
	if got.Server != server.Name || got.Port != target.Address.Port() || got.Source.Addr() != source[target.Family()] {
		t.Errorf("%s to %s: %s, want %s from %s", from, target, got, server, source[target.Family()])
	}
}

func wantOutcome(t *testing.T, from *lab.Host, target lab.Target, want lab.Outcome) {
	t.Helper()
	wait := lab.AnswerTimeout
	if want == lab.Dropped {
		wait = silence
	}
	if got := from.Probe(target, wait); got.Outcome != want {
		t.Errorf("%s to %s: %s, want %s", from, target, got, want)
	}
}

func TestEveryoneReachesEveryPod(t *testing.T) {
	l := newLab(t)
	routed, bridged := must(l.AddNode("routed")), must(l.AddBridgedNode("bridged"))
	client := must(l.AddHost("client"))
	check(t, client.RouteVia(routed.Host))
	pods := []*lab.Pod{
		must(routed.AddPod("r1", port)), must(routed.AddPod("r2", port)),
		must(bridged.AddPod("b1", port)), must(bridged.AddPod("b2", port)),
	}
	for _, pod := range pods {
		for _, target := range targets(pod.IP, port) {
			for _, from := range pods {
				wantReached(t, from.Host, target, pod.Host, from.IP)
			}
			wantReached(t, client, target, pod.Host, client.IP)
			wantReached(t, pod.Node.Host, target, pod.Host, pod.Node.Gateway)
		}
	}
}

func TestSpareAddressIsASourceOnlyWhenAsked(t *testing.T) {
	l := newLab(t)
	client, server := must(l.AddHost("client")), must(l.AddHost("server"))
	check(t, server.Serve(port))
	spare := must(client.AddAddress())
	for _, target := range targets(server.IP, port) {
		wantReached(t, client, target, server, client.IP)
		wantReached(t, client, target.From(spare), server, spare)
	}
}

func TestProbesTellRefusalsFromDrops(t *testing.T) {
	const rejected, dropped = 1, 2
	node := must(newLab(t).AddNode("node"))
	client, server := must(node.AddPod("client")), must(node.AddPod("server", rejected, dropped))
	must(node.UseIPTables(lab.NFT))
	for _, program := range []string{"iptables", "ip6tables"} {
		for _, chain := range []string{"FORWARD", "OUTPUT"} {
			for _, protocol := range []string{"tcp", "udp"} {
				must(node.Run(program, "-A", chain, "-p", protocol, "--dport", "1", "-j", "REJECT"))
				must(node.Run(program, "-A", chain, "-p", protocol, "--dport", "2", "-j", "DROP"))
			}
		}
	}
	for _, from := range []*lab.Host{client.Host, node.Host} {
		for _, target := range targets(server.IP, rejected) {
			for range 100 { // well past the kernel's default burst of ICMP errors
				wantOutcome(t, from, target, lab.Refused)
			}
		}
		for _, target := range targets(server.IP, dropped) {
			wantOutcome(t, from, target, lab.Dropped)
		}
	}
}

func TestUpstreamAnswersWhatANodeLeavesAlone(t *testing.T) {
	l := newLab(t)
	node, client := must(l.AddNode("node")), must(l.AddHost("client"))
	pod := must(node.AddPod("pod"))
	check(t, client.RouteVia(node.Host))
	all := targets(lab.ServiceRange.Nth(7), port)
	wantOutcome(t, client, all[0], lab.Dropped)

	upstream := must(l.AddUpstream("upstream", node))
	check(t, upstream.Serve(port))
	for _, target := range all {
		for _, from := range []*lab.Host{client, node.Host, pod.Host} {
			wantReached(t, from, target, upstream, from.IP)
		}
	}
}

func TestRemovedHostsAreGoneAndFreeTheirNames(t *testing.T) {
	l := newLab(t)
	node := must(l.AddNode("node"))
	client, pod := must(node.AddPod("client")), must(node.AddPod("pod", port))
	if _, err := node.AddPod("pod"); err == nil {
		t.Error("two pods share a name")
	}
	check(t, pod.Remove())
	wantOutcome(t, client.Host, lab.TCP.To(pod.IP[lab.IPv4], port), lab.Dropped)
	again := must(node.AddPod("pod", port))
	wantReached(t, client.Host, lab.TCP.To(again.IP[lab.IPv4], port), again.Host, client.IP)

	check(t, node.Remove())
	if left := l.Hosts(); len(left) != 0 {
		t.Errorf("%v outlived their node", left)
	}
}

func TestCutIsSilentAndSparesOthers(t *testing.T) {
	l := newLab(t)
	a, b, other := must(l.AddHost("a")), must(l.AddHost("b")), must(l.AddHost("other"))
	check(t, b.Serve(port))
	lasting := must(a.Connect(lab.TCP.To(b.IP[lab.IPv4], port), lab.AnswerTimeout))
	defer lasting.Close()

	restore := must(lab.Cut(a, b))
	if got := lasting.Ask(silence); got.Outcome != lab.Dropped {
		t.Errorf("an open connection across the cut: %s", got)
	}
	for _, target := range targets(b.IP, port) {
		wantOutcome(t, a, target, lab.Dropped)
		wantReached(t, other, target, b, other.IP)
	}
	check(t, restore())
	check(t, lasting.Ask(lab.AnswerTimeout).Err)
	for _, target := range targets(b.IP, port) {
		wantReached(t, a, target, b, a.IP)
	}
}

func TestThrottleHoldsBytesBack(t *testing.T) {
	const size = 1 << 20
	host := must(newLab(t).AddHost("host"))
	listener := must(host.Net.Listen("tcp", ":80"))
	defer listener.Close()
	sender := must(net.Dial("tcp", host.Addr(80).String()))
	receiver := must(listener.Accept())
	defer receiver.Close()

	restore := must(host.Throttle(10_000))
	go func() {
		defer sender.Close()
		_, _ = sender.Write(make([]byte, size))
	}()
	check(t, receiver.SetDeadline(time.Now().Add(time.Second)))
	early, _ := io.Copy(io.Discard, receiver)
	if early > size/2 {
		t.Errorf("%d bytes passed the throttle", early)
	}
	check(t, restore())
	check(t, receiver.SetDeadline(time.Now().Add(lab.AnswerTimeout)))
	if late := must(io.Copy(io.Discard, receiver)); early+late != size || must(host.BytesReceived()) < size {
		t.Errorf("%d bytes arrived and %d were counted, want %d", early+late, must(host.BytesReceived()), size)
	}
}

func TestTrafficCountsFailuresAndAFlowKeepsItsPort(t *testing.T) {
	l := newLab(t)
	client, server := must(l.AddHost("client")), must(l.AddHost("server"))
	traffic := client.StartTraffic(lab.TCP.To(server.IP[lab.IPv6], port), time.Millisecond)
	flow := must(client.StartFlow(lab.UDP.To(server.IP[lab.IPv6], port), time.Millisecond))
	eventually(t, "both are refused", func() bool { return traffic.Tally().Failed > 0 && flow.Tally().Failed > 0 })

	check(t, server.Serve(port))
	sources := map[netip.AddrPort]bool{}
	eventually(t, "both are answered", func() bool {
		tally := flow.Tally()
		if tally.Last.Outcome == lab.Reached {
			sources[tally.Last.Source] = true
		}
		return traffic.Tally().Reached["server"] > 50 && tally.Reached["server"] > 50 && len(sources) > 0
	})
	if len(sources) != 1 {
		t.Errorf("the flow came from %v", sources)
	}
	for _, tally := range []lab.Tally{traffic.Stop(), flow.Stop()} {
		if tally.Sent != tally.Failed+tally.Reached["server"] || tally.Failures[0].Outcome != lab.Refused {
			t.Errorf("wrong tally: %s", tally)
		}
	}
}

func TestTrafficIsNotFailedByAProbeThatCameBeforeTheRules(t *testing.T) {
	node := must(newLab(t).AddNode("node"))
	client, server := must(node.AddPod("client")), must(node.AddPod("server", port))
	must(node.Run("nft", "add table inet t; add chain inet t c { type nat hook prerouting priority -100; }; add rule inet t c ct state new"))
	for family, name := range [...]string{lab.IPv4: "ip", lab.IPv6: "ip6"} {
		target := lab.TCP.To(lab.ServiceRange.Nth(1)[family], port)
		target.SourcePort = 2000
		wantOutcome(t, client.Host, target, lab.Dropped)
		must(node.Run("nft", "add rule inet t c dnat "+name+" to "+server.IP[family].String()))
		wantOutcome(t, client.Host, target, lab.Dropped)

		traffic := client.StartTraffic(target, time.Hour)
		eventually(t, "one is sent", func() bool { return traffic.Tally().Sent > 0 })
		if tally := traffic.Stop(); tally.Failed > 0 {
			t.Errorf("to %s: %s", target, tally)
		}
	}
}

func TestExposeRelaysToAHost(t *testing.T) {
	host := must(newLab(t).AddHost("host"))
	check(t, host.Serve(port))
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	host.Expose(listener, port)
	conn := must(net.Dial("tcp", listener.Addr().String()))
	defer conn.Close()
	must(io.WriteString(conn, "hello\n"))
	check(t, conn.(*net.TCPConn).CloseWrite())
	if got := string(must(io.ReadAll(conn))); !strings.HasPrefix(got, `hello "host" 8080 `) {
		t.Errorf("got %q", got)
	}
}
