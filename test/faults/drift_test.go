//go:build integration

package faults

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// damage is something that another program might do to the agent's rules. Each
// breaks web over IPv4.
type damage struct {
	name string
	// foundBy is how the agent should notice: as a flush, or by an audit.
	foundBy string
	do      func(*stage)
}

// damages has those of each --proxy-mode. The first leaves nothing, as a reboot does.
var damages = map[string][]damage{
	"iptables": {
		{"FlushEverything", "flush", script(flushIPTables)},
		{"FlushNAT", "flush", script(`iptables -t nat -F`)},
		{"DeleteOneRule", "audit", script(`iptables -t nat -S | grep -e "--to-destination $POD:" | sed 's/^-A/-D/' | xargs iptables -t nat`)},
		{"AlterOneRule", "audit", script(`chain=$(iptables -t nat -S | grep -e "--to-destination $POD:" | cut -d' ' -f2)
			iptables -t nat -R "$chain" 1 -p tcp -j DNAT --to-destination "$POD:1"`)},
	},
	"nftables": {
		{"FlushEverything", "flush", script(`nft flush ruleset`)},
		{"FlushNAT", "flush", script(`nft flush table ip switchyard`)},
		{"DeleteOneElement", "audit", script(`nft delete element ip switchyard internal-frontends "{ $SERVICE . tcp . 80 }"`)},
		{"EmptyOneChain", "audit", script(`nft flush chain ip switchyard internal`)},
	},
}

const flushIPTables = `for program in iptables ip6tables; do for table in nat filter mangle; do $program -t $table -F; $program -t $table -X; done; done`

// script runs on the node, with the IPv4 addresses of web in $SERVICE and of a in $POD.
func script(text string) func(*stage) {
	return func(s *stage) {
		s.t.Helper()
		_, err := s.node.Run("sh", "-ec", fmt.Sprintf("SERVICE=%s POD=%s\n%s", s.web.Target(lab.IPv4).Address.Addr(), s.a.IP[lab.IPv4], text))
		s.must(err)
	}
}

func damagesOfMode(t *testing.T) []damage {
	t.Helper()
	all := damages[options.Mode.ProxyMode()]
	if len(all) == 0 {
		t.Fatalf("-mode=%s needs the build tag fullkernel", options.Mode)
	}
	return all
}

func (s *stage) flushEverything() {
	s.t.Helper()
	damagesOfMode(s.t)[0].do(s)
}

const (
	driftRepairs = "switchyard_agent_drift_repairs_total"
	// Audits that are slow, as on a busy machine, come up to five minutes apart.
	repairTimeout = 6 * time.Minute
)

func TestDriftHealsAndIsCounted(t *testing.T) {
	t.Parallel()
	for _, damage := range damagesOfMode(t) {
		t.Run(damage.name, func(t *testing.T) {
			s := newStage(t, options.Source)
			s.startReplicas(1, direct)
			if damage.foundBy == "audit" {
				s.startAgent(auditOften...)
			} else {
				s.startAgent()
			}
			heals := func(when string, count float64) {
				// Frozen, the agent cannot repair the damage before it is seen to be real.
				s.freeze(s.agent)
				damage.do(s)
				if damage.name == "FlushEverything" && count == 1 {
					// The write of a change may meet the flush before any check does.
					s.Apply(objects.NewService("new").BackedBy(s.a)...)
				}
				s.expectUnanswered(s.client, s.web.Target(lab.IPv4))
				s.must(s.agent.Thaw())
				s.timed("healing "+when, func() {
					ctx, cancel := context.WithTimeout(t.Context(), repairTimeout)
					defer cancel()
					s.must(lab.Poll(ctx, func() error { return s.client.Probe(s.web.Target(lab.IPv4), glance).Err }))
				})
				s.expectWeb(s.a)
				s.awaitMetric(s.metrics, count, driftRepairs, "ip_family=IPv4", "found_by="+damage.foundBy)
				s.expectHealthy()
			}
			s.awaitMetric(s.metrics, 0, driftRepairs)
			heals("with the control plane up", 1)
			s.killReplicas()
			heals("with it down", 2)
		})
	}
}
