//go:build integration

package node

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	moby "github.com/moby/ipvs"
	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const syncFailures = "switchyard_agent_sync_failures_total"

// startBlockable leaves the repair to the retry alone, except in IPVS mode, whose
// writes can be blocked only by way of a repair.
func (s *stage) startBlockable() {
	s.t.Helper()
	s.start(fmt.Sprint("--repair-drift=", s.Mode == proxy.IPVS))
}

// blockWrites makes the agent's writes fail until unblock is called.
func (s *stage) blockWrites() (unblock func()) {
	s.t.Helper()
	if s.Mode == proxy.NFTables {
		return s.seizeTables()
	}
	s.must(s.node.IPTables().FailRestore())
	if s.Mode == proxy.IPVS { // its rules are written before its servers
		s.run("sh", "-ec", "iptables -F; ip6tables -F")
		for _, family := range lab.Families {
			s.metrics.AwaitAtLeast(1, syncFailures, "ip_family="+family.String())
		}
	}
	return func() { s.must(s.node.IPTables().Heal()) }
}

// seizeTables replaces the agent's tables with ones that only another process
// may change, and that go when it does.
func (s *stage) seizeTables() (release func()) {
	s.t.Helper()
	owner := s.node.Command("nft", "--interactive")
	commands, err := owner.StdinPipe()
	s.must(err)
	s.must(s.node.Net.Start(owner))
	s.t.Cleanup(func() { commands.Close() })
	for _, family := range []string{"ip", "ip6"} {
		fmt.Fprintf(commands, "delete table %s switchyard\nadd table %[1]s switchyard { flags owner; }\n", family)
	}
	harness.Eventually(s.t, func() error {
		if listing := s.run("nft", "list", "ruleset"); strings.Count(listing, "flags owner") != 2 {
			return fmt.Errorf("nft has not taken both tables:\n%s", listing)
		}
		return nil
	})
	return func() {
		commands.Close()
		s.must(owner.Wait())
	}
}

// applyInVain returns once the agent has received a change, and failed to write it.
func (s *stage) applyInVain(all ...objects.Object) {
	s.t.Helper()
	const received = "kubeproxy_sync_proxy_rules_endpoint_changes_total"
	before := s.metrics.Value(received)
	s.Apply(all...)
	s.metrics.AwaitAtLeast(before+1, received)
	for _, family := range lab.Families {
		label := "ip_family=" + family.String()
		s.metrics.AwaitAtLeast(s.metrics.Value(syncFailures, label)+2, syncFailures, label) // one may be under way
	}
}

func TestAHealthPortSaysYesOnlyOnceTheRulesExist(t *testing.T) {
	s := newStage(t)
	service := objects.NewService("web").LoadBalancer().ExternalLocal()
	port := service.Spec.HealthCheckNodePort
	s.Apply(service.Backed()...)
	s.startBlockable()
	harness.Eventually(t, func() error { return s.httpStatus(port, http.StatusServiceUnavailable) })

	unblock := s.blockWrites()
	s.applyInVain(service.BackedBy(s.a)...)
	s.must(s.httpStatus(port, http.StatusServiceUnavailable))
	unblock()
	harness.Eventually(t, func() error { return s.httpStatus(port, http.StatusOK) })
	s.must(s.checks(s.client, service, objects.LoadBalancerIP, harness.Reaches(s.a))[lab.IPv4].Try())
}

func TestOneServicesFaultIsNamedAndClearsByItself(t *testing.T) {
	t.Run("its health port is taken", testTakenHealthPort)
	if refusals[options.Mode] != nil {
		t.Run("the kernel refuses it", testRefusedService)
	}
}

func testTakenHealthPort(t *testing.T) {
	s := newStage(t)
	service := objects.NewService("web").LoadBalancer().ExternalLocal()
	squatter, err := s.node.Net.Listen("tcp", fmt.Sprint(":", service.Spec.HealthCheckNodePort))
	s.must(err)
	defer squatter.Close()
	s.Apply(service.BackedBy(s.a)...)
	s.start("--iptables-sync-period=1h", "--ipvs-sync-period=1h")
	s.awaitFault(service, pb.ServiceFault_KIND_HEALTH_PORT)

	s.must(squatter.Close())
	harness.Eventually(t, func() error { return s.httpStatus(service.Spec.HealthCheckNodePort, http.StatusOK) })
	s.fleet.AwaitNode(s.node.Name, func(status *pb.NodeStatus) bool { return status.GetFaultCount() == 0 })
}

// awaitFault waits until the fleet view lists this fault, with a cause, and no other.
func (s *stage) awaitFault(service *objects.Service, kind pb.ServiceFault_Kind) *pb.NodeStatus {
	s.t.Helper()
	return s.fleet.AwaitNode(s.node.Name, func(status *pb.NodeStatus) bool {
		faults := status.GetFaults()
		return len(faults) == 1 && faults[0].GetService() == service.Namespace+"/"+service.Name && faults[0].GetKind() == kind && faults[0].GetCause() != ""
	})
}

// refusal makes the kernel refuse a TCP frontend.
type refusal func(*stage, netip.AddrPort) (relent func())

// In nftables mode nothing outside the agent can stand in one Service's way, so
// that back end's own tests cover it.
var refusals = map[proxy.Mode]refusal{
	proxy.IPTablesNFT: (*stage).refuseRules, proxy.IPTablesLegacy: (*stage).refuseRules, proxy.IPVS: (*stage).occupyServer,
}

func (s *stage) refuseRules(frontend netip.AddrPort) (relent func()) {
	s.must(s.node.IPTables().RefuseRestore(frontend.Addr().String() + "/32"))
	return func() { s.must(s.node.IPTables().Heal()) }
}

func (s *stage) occupyServer(frontend netip.AddrPort) (relent func()) {
	do := func(change func(*moby.Handle, *moby.Service) error) {
		s.must(s.node.Net.Do(func() error {
			handle, err := moby.New("")
			if err != nil {
				return err
			}
			defer handle.Close()
			return change(handle, &moby.Service{
				AddressFamily: unix.AF_INET, Protocol: unix.IPPROTO_TCP, SchedName: "rr", Netmask: 0xffffffff,
				Address: frontend.Addr().AsSlice(), Port: frontend.Port(),
			})
		}))
	}
	do((*moby.Handle).NewService)
	return func() { do((*moby.Handle).DelService) }
}

func testRefusedService(t *testing.T) {
	const syncPeriod = time.Second
	s := newStageOn(t, options.Source)
	bad, changed, added := objects.NewService("bad").External(), objects.NewService("changed"), objects.NewService("added")
	s.Apply(changed.BackedBy(s.a)...)
	agent := s.start("--iptables-sync-period="+syncPeriod.String(), "--ipvs-sync-period="+syncPeriod.String())
	s.must(agent.Stop())

	// An agent that starts gets all three in one batch.
	s.Apply(slices.Concat(bad.BackedBy(s.a), changed.BackedBy(s.b), added.BackedBy(s.a))...)
	// IPVS mode would take over another's server on a ClusterIP.
	relent := refusals[s.Mode](s, bad.Targets(objects.ExternalIP, s.node.IP[lab.IPv4])[0].Address)
	s.must(agent.Restart())
	s.expect(changed, harness.Reaches(s.b))
	s.expect(added, harness.Reaches(s.a))
	if status := s.awaitFault(bad, pb.ServiceFault_KIND_ISOLATED); status.GetState() != pb.NodeState_NODE_STATE_FAILING || status.GetError() != "" {
		t.Errorf("want a failing node whose syncs succeed: %v", status)
	}
	s.awaitEvent(bad, "FailedToProgramService")

	isolated := time.Now()
	harness.Eventually(t, func() error {
		if time.Since(isolated) < 3*syncPeriod {
			return errors.New("a stuck node would not have failed its health check yet")
		}
		return s.httpStatus(proxy.HealthPort, http.StatusOK)
	})
	s.Apply(changed.BackedBy(s.a)...)
	s.expect(changed, harness.Reaches(s.a))
	s.awaitFault(bad, pb.ServiceFault_KIND_ISOLATED)

	relent()
	s.expect(bad, harness.Reaches(s.a))
	if status := s.fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC); status.GetFaultCount() != 0 {
		t.Errorf("after recovery: %v", status)
	}
}

// awaitEvent waits for a warning that names the node. Without an API server the replica logs it.
func (s *stage) awaitEvent(service *objects.Service, reason string) {
	s.t.Helper()
	harness.Eventually(s.t, func() error {
		record := s.ControlPlanes[0].Log()
		if s.API != nil {
			events, err := s.API.Client.EventsV1().Events(service.Namespace).List(s.t.Context(), metav1.ListOptions{FieldSelector: "type=Warning"})
			if err != nil {
				return err
			}
			record = ""
			for _, event := range events.Items {
				record += fmt.Sprintf("%s %q %s\n", event.Reason, event.Regarding.Name, event.Note)
			}
		}
		for line := range strings.Lines(record) {
			if strings.Contains(line, reason) && strings.Contains(line, `"`+service.Name+`"`) && strings.Contains(line, "node "+s.node.Name) {
				return nil
			}
		}
		return fmt.Errorf("no %s about %s among:\n%s", reason, service.Name, record)
	})
}
