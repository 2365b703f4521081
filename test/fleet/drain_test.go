//go:build integration

package fleet

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

// fallback is how long a hook is held when the agent cannot know.
const fallback = 5 * time.Second

var patientHook = []string{clusterCIDR, harness.DrainFlag, "--drain-timeout=10m"}

func callHook(t *testing.T, pod *lab.Pod) *harness.Hook {
	return harness.CallHook(t, pod.Node.Host, pod.IP[lab.IPv4], "/drain")
}

// simulate starts an agent with no kernel, and returns once a replica serves it.
func (s stage) simulate(replica int, options simulated.Options) *simulated.Agent {
	options.Replicas = []string{s.ControlPlanes[replica].Address}
	agent := simulated.Start(s.t.Context(), options)
	s.t.Cleanup(agent.Stop)
	harness.Must(s.t, simulated.Fleet{agent}.Await(s.t.Context(), simulated.Served))
	return agent
}

func TestAHookEndsOnlyOnceNoKernelPicksItsPod(t *testing.T) {
	t.Parallel()
	s := newStage(t, options.Source, 2)
	home, slow := s.AddNode("home"), s.AddNode("slow")
	old, next := s.AddPod(home, "a"), s.AddPod(home, "b")
	web := objects.NewService("web")
	s.Apply(web.BackedBy(old)...)
	s.join(home, options.Mode, 0, patientHook...)
	// This node's writes take long enough for an early answer to show in packets.
	s.join(slow, proxy.IPTablesNFT, 1, clusterCIDR, "--iptables-min-sync-period=1s")
	for round := range 4 {
		s.Apply(web.BackedBy(old, next)...)
		s.await(0, web)
		var hook *harness.Hook
		if round%2 == 0 {
			hook = callHook(t, old)
			harness.IsHeld(hook)
			s.Apply(web.Affinity(int32(60 + round))) // this starts the slow node's pause
			s.await(0, web)
		}
		s.Apply(web.Backed(objects.Draining(old), objects.Ready(next))...)
		if hook == nil {
			hook = callHook(t, old)
		}
		hook.Ends("200 drained: no live node picks the pod; nodes left out: 0", 0)
		for _, family := range lab.Families {
			harness.Must(t, harness.Check{From: slow.Host, To: web.Target(family), Want: harness.Reaches(next)}.Try())
		}
		old, next = next, old
	}
}

func TestWhatAHookWaitsFor(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 2)
	home, away := s.AddNode("home"), s.AddNode("away")
	spare, remote := s.AddPod(home, "spare"), s.AddPod(away, "remote")
	s.join(home, options.Mode, 0, patientHook...)
	other := s.simulate(1, simulated.Options{Node: away.Name})
	start := func(service *objects.Service, endpoints ...objects.Endpoint) {
		s.Apply(service.Backed(endpoints...)...)
		s.await(0, service)
	}
	// change does not wait, since some node may not confirm it.
	change := func(service *objects.Service, endpoints ...objects.Endpoint) {
		s.Apply(service.Backed(endpoints...)...)
	}
	// holdsUntil wants a pod to be held after each step but the last.
	holdsUntil := func(what string, pod *lab.Pod, steps ...func()) {
		t.Log(what)
		hook := callHook(t, pod)
		for _, step := range steps {
			harness.IsHeld(hook)
			step()
		}
		hook.Ends("200 drained", 0)
	}
	pod, one, two := s.AddPod(home, "pod"), objects.NewService("one"), objects.NewService("two")
	holdsUntil("in no Service", pod)

	start(one, objects.Ready(pod), objects.Ready(spare))
	start(two, objects.Ready(pod), objects.Ready(spare))
	holdsUntil("in two Services", pod,
		func() { change(one, objects.Draining(pod), objects.Ready(spare)) }, func() { change(two, objects.Draining(pod), objects.Ready(spare)) })

	start(one, objects.Ready(pod), objects.Ready(spare))
	holdsUntil("in both families", pod,
		func() { s.Apply(one.Slice("main", lab.IPv4, objects.Draining(pod), objects.Ready(spare))) },
		func() { s.Apply(one.Slice("main", lab.IPv6, objects.Draining(pod), objects.Ready(spare))) })

	start(one, objects.Draining(pod))
	holdsUntil("the last endpoint", pod, func() { change(one, objects.Draining(pod), objects.Ready(remote)) })

	local := objects.NewService("local").InternalLocal()
	start(local, objects.Draining(pod), objects.Ready(remote))
	holdsUntil("the last on its node, under a Local policy", pod, func() { change(local, objects.Draining(pod), objects.Ready(spare)) })

	start(one, objects.Ready(pod), objects.Ready(spare))
	holdsUntil("a restart for liveness, in a pod whose readiness fails too", pod, func() { change(one, objects.Unready(pod), objects.Ready(spare)) })

	start(one, objects.Ready(pod), objects.Ready(spare))
	other.Set(simulated.Condition{Stuck: true})
	change(one, objects.Draining(pod), objects.Ready(spare))
	holdsUntil("a node that is behind", pod, func() { other.Set(simulated.Condition{}) })

	other.Set(simulated.Condition{Faults: []*pb.ServiceFault{{Service: "default/one", Kind: pb.ServiceFault_KIND_ISOLATED, Cause: "refused"}}})
	harness.Inspect(t, s.ControlPlanes[1].Address).AwaitState(away.Name, pb.NodeState_NODE_STATE_FAILING)
	holdsUntil("a node that cannot program the Service", pod, func() { other.Set(simulated.Condition{}) })

	t.Log("a pod that becomes the last endpoint during its minimum hold")
	start(one, objects.Draining(pod), objects.Ready(spare))
	hook := harness.CallHook(t, home.Host, pod.IP[lab.IPv4], "/drain?min=3s")
	harness.IsHeld(hook)
	start(one, objects.Draining(pod))
	time.Sleep(3 * time.Second)
	harness.IsHeld(hook)
	change(one, objects.Draining(pod), objects.Ready(spare))
	hook.Ends("200 drained", 3*time.Second)

	other.Set(simulated.Condition{Silent: true})
	change(one, objects.Draining(pod), objects.Ready(remote))
	callHook(t, pod).Ends("200 drained: no live node picks the pod; nodes left out: 1", 0)
}

func TestAHookThatCannotKnowWaitsAFixedTime(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 2)
	home, away := s.AddNode("home"), s.AddNode("away")
	idle, stuck, sixOnly, remote := s.AddPod(home, "idle"), s.AddPod(home, "stuck"), s.AddPod(home, "six"), s.AddPod(away, "remote")
	misplaced := objects.Ready(s.AddPod(home, "misplaced"))
	misplaced.Node = away.Name
	// With publishNotReadyAddresses, a pod stays ready while it terminates.
	web := objects.NewService("web")
	s.Apply(web.Backed(objects.Ready(stuck).With(true, true, true), objects.Unready(idle), objects.Ready(remote), misplaced)...)
	s.Apply(objects.NewService("six").Families(lab.IPv6).BackedBy(sixOnly)...)
	s.join(home, options.Mode, 0, clusterCIDR, harness.DrainFlag, "--drain-timeout=8s")
	other := s.simulate(1, simulated.Options{Node: away.Name})

	call := func(ip lab.Addrs, path string) *harness.Hook {
		return harness.CallHook(t, home.Host, ip[lab.IPv4], path)
	}
	for hook, want := range map[*harness.Hook]struct {
		answer string
		least  time.Duration
	}{
		callHook(t, stuck):           {"200 timeout", 8 * time.Second},
		callHook(t, sixOnly):         {"200 fallback: the pod may be an endpoint in the other IP family", fallback},
		call(misplaced.IP, "/drain"): {"200 fallback: that IP is an endpoint on another node", fallback},
		call(home.IP, "/drain"):      {"200 fallback: the address is no pod's own", fallback},
		call(lab.Addrs{netip.MustParseAddr("127.0.0.1")}, "/drain"): {"200 fallback: the address is no pod's own", fallback},
		call(idle.IP, "/drain?min=9s"):                              {"200 drained", 9 * time.Second},
		call(stuck.IP, "/drain?min=a+while"):                        {`400 min is "a while"`, 8 * time.Second},
	} {
		hook.Ends(want.answer, want.least)
	}

	other.Stop()
	shadow := s.simulate(1, simulated.Options{Node: away.Name, Shadow: true})
	callHook(t, idle).Ends("200 fallback: kube-proxy serves some nodes", fallback)
	shadow.Stop()
	harness.Must(t, s.ControlPlanes[1].Kill())
	callHook(t, idle).Ends("cannot be asked", fallback)
	harness.Must(t, s.ControlPlanes[0].Kill())
	callHook(t, idle).Ends("200 fallback: no replica can answer", fallback)
}

func TestWaitForAnEndpointToBeGone(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 2)
	home, away := s.AddNode("home"), s.AddNode("away")
	old, next, web := s.AddPod(home, "a"), s.AddPod(home, "b"), objects.NewService("web")
	s.Apply(web.BackedBy(old, next)...)
	s.join(home, options.Mode, 0)
	other := s.simulate(1, simulated.Options{Node: away.Name})
	s.await(0, web)
	endpoint := "endpoint/" + old.IP[lab.IPv6].String()
	gone := func(flags ...string) outcome {
		return s.ask(0, slices.Concat([]string{"wait", "--gone", endpoint}, flags)...)
	}

	s.ask(0, "wait", endpoint).want(noReply, "only be waited for with --gone")
	s.ask(0, "wait", "--gone", "endpoint/10.0.0.1:80").want(noReply, "with no port")
	gone("--timeout=2s").want(badNews, "still used", "by default/web")
	other.Set(simulated.Condition{Stuck: true})
	s.Apply(web.Backed(objects.Draining(old), objects.Ready(next))...)
	harness.Inspect(t, s.ControlPlanes[0].Address).AwaitState(away.Name, pb.NodeState_NODE_STATE_BEHIND)
	gone("--timeout=2s", "--skip-down").want(badNews, "not confirmed on 1 of 2 nodes", "away it is").without("home")
	other.Set(simulated.Condition{})
	gone().want(well, "is gone from 2 nodes")

	other.Set(simulated.Condition{Faults: []*pb.ServiceFault{{Service: "default/former", Kind: pb.ServiceFault_KIND_ISOLATED, Cause: "refused"}}})
	harness.Inspect(t, s.ControlPlanes[0].Address).AwaitState(away.Name, pb.NodeState_NODE_STATE_FAILING)
	gone("--timeout=2s").want(badNews, "away it cannot program default/former")

	other.Stop()
	gone("--timeout=4s").want(badNews, "not confirmed on 1 of 2 nodes", "away its agent is disconnected")
	gone("--skip-down").want(well, "is gone from 1 node", "Left out: 1 node")
	s.ask(0, "wait", "service/web", "--timeout=3s").want(badNews, "away its agent is disconnected")
	s.ask(0, "wait", "service/web", "--skip-down").want(well, "is live on 1 node", "Left out: 1 node")
}
