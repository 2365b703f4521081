//go:build integration

package conformance

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// flow is one UDP socket that sends without pause, so its conntrack entry never expires.
type flow struct {
	*lab.Traffic
	target lab.Target
}

func (s *stage) startFlows(from *lab.Host, targets []lab.Target) (flows []flow) {
	s.t.Helper()
	for _, target := range targets {
		traffic, err := from.StartFlow(target, 50*time.Millisecond)
		s.must(err)
		flows = append(flows, flow{traffic, target})
	}
	return flows
}

// answer is the part of a result that a flow is judged by.
type answer struct {
	outcome lab.Outcome
	server  string
	port    uint16
}

var refusal = answer{outcome: lab.Refused}

func answerOf(pod *lab.Pod) answer { return answer{lab.Reached, pod.Name, objects.PodPort} }

// wantFlows waits until each flow gets the answer to a datagram sent after the call.
func (s *stage) wantFlows(name string, flows []flow, want answer) {
	s.t.Helper()
	var before []int
	for _, f := range flows {
		before = append(before, f.Tally().Sent)
	}
	harness.Eventually(s.t, func() error {
		var errs []error
		for i, f := range flows {
			tally := f.Tally()
			if got := tally.Last; tally.Sent < before[i]+2 || (answer{got.Outcome, got.Server, got.Port}) != want {
				errs = append(errs, fmt.Errorf("%s: the flow to %s: %s, want %v", name, f.target, got, want))
			}
		}
		return errors.Join(errs...)
	})
}

func testUDPFlowsFollowEndpoints(t *testing.T) {
	s := newStage(t)
	s.start(clusterCIDR)
	service := s.service(udpPort)
	toNodePort := s.startFlows(s.client, s.targets(service, objects.NodePort))
	toClusterIP := s.startFlows(s.caller.Host, s.targets(service, objects.ClusterIP))
	toExternal := slices.Concat(
		s.startFlows(s.client, s.targets(service, objects.ExternalIP)),
		s.startFlows(s.caller.Host, s.targets(service, objects.LoadBalancerIP)),
	)
	all := slices.Concat(toNodePort, toClusterIP, toExternal)
	untouched := answer{lab.Reached, s.upstream.Name, objects.ServicePort}
	step := func(name string, want answer, changes ...objects.Object) {
		t.Helper()
		s.put(changes...)
		s.sync()
		s.wantFlows(name, all, want)
	}
	// These leave entries without NAT, which rules alone would never change.
	s.wantFlows("before the Service", toNodePort, refusal)
	s.wantFlows("before the Service", toExternal, untouched)

	s.put(service.Backed()...)
	s.sync()
	s.wantFlows("before any endpoint", toExternal, when(ipvs(), refusal, onPurpose(refusal, untouched)))

	step("the first endpoint", answerOf(s.a1), service.BackedBy(s.a1)...)
	step("the endpoint replaced", answerOf(s.b1), service.BackedBy(s.b1)...)
	step("the endpoint unready", answerOf(s.b2), service.Backed(unready(s.b1), ready(s.b2))...)
	// IPVS ends a flow itself when its destination goes.
	step("no endpoints", when(ipvs(), refusal, onPurpose(refusal, answerOf(s.b2))), service.Backed()...)
	step("an endpoint again", answerOf(s.a1), service.BackedBy(s.a1)...)
	service.Spec.Ports[0].TargetPort.IntVal = otherPort
	last := answer{lab.Reached, s.a1.Name, otherPort}
	step("another target port", last, service.BackedBy(s.a1)...)

	s.Delete(service.Backed()...)
	s.AwaitSync()
	s.wantFlows("the Service deleted", toNodePort, when(ipvs(), refusal, onPurpose(refusal, last)))
	s.wantFlows("the Service deleted", toExternal, when(ipvs(), untouched, onPurpose(untouched, last)))

	// kube-proxy cleans up only when slices change.
	late := s.service(udpPort)
	toLate := s.startFlows(s.client, s.targets(late, objects.ExternalIP))
	s.put(late.Slices("main", ready(s.a1))...)
	s.sync()
	s.wantFlows("slices before their Service", toLate, untouched)
	s.put(late)
	s.sync()
	s.wantFlows("a Service after its slices", toLate, when(ipvs(), answerOf(s.a1), onPurpose(answerOf(s.a1), untouched)))
}

func testUDPFlowsThatStay(t *testing.T) {
	s := newStage(t)
	serving, witness, shared := s.service(udpPort), s.service(udpPort), s.service(udpPort, tcpPort)
	for _, service := range []*objects.Service{serving, witness, shared} {
		s.put(service.BackedBy(s.b1)...)
	}
	s.start(clusterCIDR)

	toServing := s.startFlows(s.caller.Host, s.targets(serving, objects.ClusterIP))
	toWitness := s.startFlows(s.caller.Host, s.targets(witness, objects.ClusterIP))
	var overTCP []flow
	for _, ip := range s.node.IP {
		overTCP = append(overTCP, s.startFlows(s.caller.Host, shared.Targets(objects.ClusterIP, ip)[1:])...)
	}
	// This flow only shares a NodePort's number. Being masqueraded, it would get
	// a new source port if its entry were deleted.
	number := uint16(witness.Spec.Ports[0].NodePort)
	s.must(s.remote.Serve(number))
	bystander := lab.UDP.To(s.remote.IP[lab.IPv4], number)
	bystander.Mark = defaultMasqueradeMark
	unrelated, err := s.node.Connect(bystander, lab.AnswerTimeout)
	s.must(err)
	defer unrelated.Close()
	before := unrelated.Ask(lab.AnswerTimeout)
	s.must(before.Err)
	for _, flows := range [][]flow{toServing, toWitness, overTCP} {
		s.wantFlows("at first", flows, answerOf(s.b1))
	}

	s.put(serving.Backed(draining(s.b1), ready(s.b2))...)
	s.put(shared.BackedBy(s.b2)...)
	s.sync()
	// Once the witness has moved, a clean-up has seen the changes before it.
	s.put(witness.BackedBy(s.b2)...)
	s.sync()
	s.wantFlows("the witness", toWitness, answerOf(s.b2))
	s.AwaitSync()

	s.wantFlows("a TCP connection", overTCP, answerOf(s.b1))
	s.wantFlows("an endpoint that still serves", toServing, answerOf(when(ipvs(), s.b2, s.b1))) // IPVS drains only TCP
	after := unrelated.Ask(lab.AnswerTimeout)
	s.must(after.Err)
	if survived, want := after.Source == before.Source, onPurpose(true, false); survived != want {
		t.Errorf("an unrelated flow came from %s and then %s; want it to survive: %t", before.Source, after.Source, want)
	}
}
