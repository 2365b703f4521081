//go:build integration

package harness_test

import (
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

func TestMain(m *testing.M) { netns.Main(m) }

// Rules written by hand stand in for a proxy, so that the truth is known.
func TestChecksPassOnlyWhenTheyHold(t *testing.T) {
	l, err := lab.New()
	harness.Must(t, err)
	defer l.Close()
	node, err := l.AddNode("node")
	harness.Must(t, err)
	pod := func(name string) *lab.Pod {
		pod, err := node.AddPod(name, 8080)
		harness.Must(t, err)
		return pod
	}
	client, a, b, c := pod("client"), pod("a"), pod("b"), pod("c")
	const spread, masqueraded, refused, dropped = 1, 2, 3, 4
	_, err = node.Run("sh", "-ec", `
		iptables-nft -t nat -A PREROUTING -p tcp --dport 1 -m statistic --mode nth --every 2 --packet 0 -j DNAT --to "$0:8080"
		iptables-nft -t nat -A PREROUTING -p tcp --dport 1 -j DNAT --to "$1:8080"
		iptables-nft -t nat -A PREROUTING -p tcp --dport 2 -j DNAT --to "$2:8080"
		iptables-nft -t nat -A POSTROUTING -d "$2" -j MASQUERADE
		iptables-nft -A FORWARD -p tcp --dport 3 -j REJECT`, a.IP[lab.IPv4].String(), b.IP[lab.IPv4].String(), c.IP[lab.IPv4].String())
	harness.Must(t, err)

	for name, test := range map[string]struct {
		port  uint16
		want  harness.Want
		holds bool
	}{
		"the exact set":        {spread, harness.Reaches(a, b).Kept().OnPort(8080), true},
		"a server too few":     {spread, harness.Reaches(a), false},
		"a server too many":    {spread, harness.Reaches(a, b, c), false},
		"any of more":          {spread, harness.ReachesAny(a, b, c), true},
		"any of too few":       {spread, harness.ReachesAny(a, c), false},
		"the wrong port":       {spread, harness.Reaches(a, b).OnPort(80), false},
		"not masqueraded":      {spread, harness.Reaches(a, b).MasqueradedBy(node), false},
		"masqueraded":          {masqueraded, harness.Reaches(c).MasqueradedBy(node), true},
		"not kept":             {masqueraded, harness.Reaches(c).Kept(), false},
		"an answer is no drop": {spread, harness.Dropped, false},
		"a refusal":            {refused, harness.Refused, true},
		"a refusal is no drop": {refused, harness.Dropped, false},
		"a drop":               {dropped, harness.Dropped, true},
		"a drop is no refusal": {dropped, harness.Refused, false},
	} {
		check := harness.Check{From: client.Host, To: lab.TCP.To(lab.ServiceRange.Nth(1)[lab.IPv4], test.port), Want: test.want}
		if err := check.Try(); (err == nil) != test.holds {
			t.Errorf("%s: got %v, want it to hold: %t", name, err, test.holds)
		}
	}
}
