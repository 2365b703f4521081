//go:build integration && fullkernel

package lab_test

import (
	"net/netip"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

func TestSCTPProbes(t *testing.T) {
	const rejected, dropped = 1, 2
	l := newLab(t)
	node := must(l.AddNode("node"))
	client, server := must(node.AddPod("client")), must(must(l.AddNode("other")).AddPod("server"))
	for family, program := range []string{"iptables-nft", "ip6tables-nft"} {
		must(node.Run(program, "-A", "FORWARD", "-p", "sctp", "--dport", "1", "-j", "REJECT"))
		must(node.Run(program, "-A", "FORWARD", "-p", "sctp", "--dport", "2", "-j", "DROP"))
		ip := server.IP[family]
		for _, number := range []uint16{port, rejected, dropped} {
			check(t, server.ServeAt(lab.SCTP, netip.AddrPortFrom(ip, number)))
		}
		wantReached(t, client.Host, lab.SCTP.To(ip, port), server.Host, client.IP)
		wantOutcome(t, client.Host, lab.SCTP.To(ip, rejected), lab.Refused)
		wantOutcome(t, client.Host, lab.SCTP.To(ip, dropped), lab.Dropped)
	}
}
