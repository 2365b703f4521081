package history

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/vary"
)

// replica is a history with a real view, and agents whose every revision concerns them.
type replica struct {
	*History
	view  *view.View
	head  uint64
	fleet Fleet
}

func newReplica(maxBytes int) *replica {
	return &replica{History: New(maxBytes), view: view.New(view.Options{}), head: 1}
}

func (r *replica) Through(revision uint64) uint64 { return revision }

func (r *replica) publish(batch objects.Batch) {
	r.head++
	batch.Versions.Slices = r.head
	record := r.Prepare(batch, r.view)
	record.Expect(r.view.Apply(batch), r.head)
	record.Record()
}

func (r *replica) join(node string) *Follower {
	r.fleet.Nodes = append(r.fleet.Nodes, &pb.NodeStatus{Name: node})
	return r.Follow(&pb.Hello{Node: node}, r, r.head, true)
}

func (r *replica) create(name state.Name, n int) {
	spec := state.Spec{Ports: []state.PortSpec{{Protocol: state.TCP, Port: 80}}, Families: []state.Addresses{{ClusterIP: netip.AddrFrom4([4]byte{10, 96, byte(n >> 8), byte(n)})}}}
	r.publish(objects.Batch{Services: map[state.Name]*objects.Service{name: {Name: name, Spec: spec}}})
}

func slice(name, service state.Name, endpoints ...objects.Endpoint) objects.Batch {
	ports := []objects.SlicePort{{Protocol: state.TCP, Port: 8080}}
	return objects.Batch{Slices: map[state.Name]*objects.Slice{name: {Name: name, Service: service, Ports: ports, Endpoints: endpoints}}}
}

func ready(n int) objects.Endpoint {
	return objects.Endpoint{Addr: netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)}), Node: "n", Pod: fmt.Sprint("web-5f4884758f-", n), Ready: true}
}

// ask does what the first replica does for a caller.
func ask(filter *pb.HistoryRequest, replicas ...*replica) *pb.HistoryResponse {
	var parts []*pb.HistoryResponse
	for _, r := range replicas {
		parts = append(parts, r.Select(filter))
	}
	response := Merge(filter, parts)
	var counts []*pb.CountArrivalsResponse
	for _, r := range replicas {
		counts = append(counts, r.Count(Keys(response, filter.GetNode()), r.fleet))
	}
	AddArrivals(response, filter.GetNode(), counts)
	return response
}

// The naive twin keeps a copy of every endpoint's condition after every change.
func TestUndoingChangesGivesEveryEarlierState(t *testing.T) {
	for seed := range uint64(50) {
		synctest.Test(t, func(t *testing.T) {
			random, r := rand.New(rand.NewPCG(seed, 0)), newReplica(DefaultBytes)
			r.create("a/web", 1)
			past := map[time.Time]map[string]pb.EndpointCondition{}
			for range 30 {
				time.Sleep(time.Second)
				// Endpoints move between the two slices, which change alone or together.
				batch, now, members := objects.Batch{Slices: map[state.Name]*objects.Slice{}}, map[string]pb.EndpointCondition{}, [2][]objects.Endpoint{}
				both := random.IntN(2) == 0
				for _, n := range random.Perm(8)[:random.IntN(8)] {
					e, side := ready(n), random.IntN(2)
					e.Ready, e.Serving, e.Terminating = random.IntN(2) == 0, random.IntN(2) == 0, random.IntN(3) == 0
					if other := r.view.Slice("a/1"); both || other == nil || other.Find(e.Addr, 0) == nil {
						members[side] = append(members[side], e)
					}
				}
				if maps.Copy(batch.Slices, slice("a/0", "a/web", members[0]...).Slices); both {
					maps.Copy(batch.Slices, slice("a/1", "a/web", members[1]...).Slices)
				}
				r.publish(batch)
				_, all := r.view.Service("a/web")
				for _, e := range endpointsOf(all) {
					now[e.Addr.String()] = condition(&e)
				}
				past[time.Now().Add(time.Millisecond)] = now
			}
			for at, want := range past {
				_, all := r.view.Service("a/web")
				got := map[string]pb.EndpointCondition{}
				for _, e := range r.Undo("a/web", all, at).GetEndpoints() {
					if e.GetBefore() != pb.EndpointCondition_ENDPOINT_CONDITION_ABSENT {
						got[e.GetAddress()] = e.GetBefore()
					}
				}
				if !maps.Equal(got, want) {
					t.Fatalf("seed %d, %s ago: got %v, want %v", seed, time.Since(at), got, want)
				}
			}
			if r.Undo("a/web", nil, time.Now().Add(-time.Hour)).GetKnown() {
				t.Error("it claims to know a time before its record began")
			}
		})
	}
}

// The naive twin keeps the time of every change on every node.
func TestArrivalsOfTwoReplicasEqualTheNaiveOnes(t *testing.T) {
	for seed := range uint64(30) {
		synctest.Test(t, func(t *testing.T) {
			random, replicas := rand.New(rand.NewPCG(seed, 0)), []*replica{newReplica(DefaultBytes), newReplica(DefaultBytes)}
			var followers []*Follower
			for _, r := range replicas {
				r.create("a/web", 1)
			}
			for n := range 1 + random.IntN(12) {
				followers = append(followers, replicas[random.IntN(2)].join(fmt.Sprint("node-", n)))
			}
			var published []time.Time
			took := map[int]map[string]time.Duration{}
			for change := range 20 {
				for _, r := range replicas {
					r.publish(slice("a/web", "a/web", ready(change)))
				}
				published, took[change] = append(published, time.Now()), map[string]time.Duration{}
				for _, i := range random.Perm(len(followers))[:random.IntN(len(followers)+1)] {
					age := time.Duration(random.IntN(5000)) * time.Microsecond
					time.Sleep(age + time.Duration(1+random.IntN(300))*time.Millisecond)
					followers[i].Report(&pb.Report{Writes: []*pb.Write{{Revision: replicas[0].head, AgeMicros: uint64(age.Microseconds())}}})
					for earlier, at := range published {
						if _, arrived := took[earlier][followers[i].node]; !arrived {
							took[earlier][followers[i].node] = time.Since(at) - age
						}
					}
				}
				time.Sleep(time.Millisecond)
			}
			for change, e := range ask(&pb.HistoryRequest{}, replicas...).GetEntries()[1:] {
				a, times, half := e.GetChange().GetArrival(), slices.Sorted(maps.Values(took[change])), (len(followers)+1)/2
				right := int(a.GetNodes()) == len(followers) && int(a.GetPending()) == len(followers)-len(times) &&
					(a.GetHalf() != nil) == (len(times) >= half) && (a.GetAll() != nil) == (len(times) == len(followers))
				if got := a.GetHalf().AsDuration(); right && a.GetHalf() != nil {
					right = got >= times[half-1] && got <= times[half-1]*126/100
				}
				if right && a.GetAll() != nil {
					right = a.GetAll().AsDuration() == times[len(times)-1] && took[change][a.GetSlowest()[0].GetNode()] == times[len(times)-1]
				}
				if !right {
					t.Fatalf("seed %d, change %d: got {%v} for %d nodes that took %v", seed, change, a, len(followers), took[change])
				}
			}
		})
	}
}

func TestANodeThatWasAwayGetsLateWhatItMissed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReplica(DefaultBytes)
		r.create("a/web", 1)
		r.publish(slice("a/web", "a/web", ready(1)))
		held := &pb.Versions{EndpointSlices: r.head}
		r.publish(slice("a/web", "a/web", ready(2)))
		time.Sleep(time.Minute)
		r.fleet.Nodes = []*pb.NodeStatus{{Name: "away"}, {Name: "new"}}
		r.Follow(&pb.Hello{Node: "away", Versions: held}, r, r.head, false).Report(&pb.Report{AppliedRevision: r.head})
		r.Follow(&pb.Hello{Node: "new"}, r, r.head, false).Report(&pb.Report{AppliedRevision: r.head})
		got := ask(&pb.HistoryRequest{Node: "away"}, r).GetEntries()
		if len(got) != 1 || got[0].GetChange().GetArrival().GetNodes() != 1 || got[0].GetChange().GetArrival().GetAll().AsDuration() != time.Minute {
			t.Errorf("got %v", got)
		}
	})
}

func TestAFailingNodeStillLacksAChangeAfterItReconnects(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReplica(DefaultBytes)
		r.create("a/web", 1)
		time.Sleep(time.Minute)
		r.publish(slice("a/web", "a/web", ready(1)))
		time.Sleep(time.Minute)
		r.join("failing").Report(&pb.Report{Error: "refused", UnappliedAge: durationpb.New(time.Minute)})
		if got := ask(&pb.HistoryRequest{Node: "failing"}, r).GetEntries(); len(got) != 1 || got[0].GetChange().GetArrival().GetPending() != 1 {
			t.Errorf("got %v", got)
		}
	})
}

func TestAnEndpointThatMovesBetweenSlicesHasNotChanged(t *testing.T) {
	r := newReplica(DefaultBytes)
	r.create("a/web", 1)
	r.publish(slice("a/0", "a/web", ready(1)))
	r.publish(slice("a/1", "a/web", ready(1)))
	r.publish(slice("a/0", "a/web"))
	if got := r.Select(&pb.HistoryRequest{}).GetEntries(); len(got) != 2 {
		t.Errorf("got %v", got)
	}
}

func TestAReplicaThatHasJustStartedAnswersFromAnOlderOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := newReplica(DefaultBytes)
		began := time.Now()
		old.create("a/web", 1)
		time.Sleep(time.Minute)
		young := newReplica(DefaultBytes)
		for _, r := range []*replica{young, old} {
			time.Sleep(time.Millisecond)
			r.create("a/other", 2)
			r.RecordHold(&pb.Hold{Subject: "n"}, false)
		}
		old.join("n").Report(&pb.Report{Repairs: []string{"a chain is missing"}})
		if got := ask(&pb.HistoryRequest{}, young, old); len(got.GetEntries()) != 4 || !got.GetReachesBackTo().AsTime().Equal(began) ||
			!got.GetEntries()[0].GetChange().GetArrival().GetPartial() || got.GetEntries()[1].GetChange().GetArrival().GetPartial() {
			t.Errorf("want two changes, of which only the first is partly on record, a hold and a repair; got %v", got)
		}
	})
}

func TestMemoryIsBoundedAndABusyServiceLeavesTheOthers(t *testing.T) {
	const limit = 2 << 20
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	r := newReplica(limit)
	r.create("a/quiet", 1)
	r.create("a/busy", 2)
	for n := range 10000 {
		r.publish(slice("a/busy", "a/busy", ready(n)))
	}
	all := r.Select(&pb.HistoryRequest{Limit: maxLimit})
	if all.GetEntries()[0].GetChange().GetService() != "a/quiet" || !slices.Equal(all.GetBusy(), []string{"a/busy"}) {
		t.Errorf("the oldest entry is %v, and the busy Services are %v", all.GetEntries()[0], all.GetBusy())
	}
	if busy := r.Select(&pb.HistoryRequest{Service: "a/busy"}); !busy.GetReachesBackTo().AsTime().After(all.GetReachesBackTo().AsTime()) {
		t.Error("the busy Service's history claims to reach as far back as the others'")
	}

	for n := range 10000 {
		name := state.Name(fmt.Sprint("a/s", n))
		r.create(name, 3)
		r.publish(objects.Batch{Services: map[state.Name]*objects.Service{name: nil}})
	}
	if !r.Select(&pb.HistoryRequest{}).GetReachesBackTo().AsTime().After(all.GetReachesBackTo().AsTime()) {
		t.Error("it has dropped entries, and claims to reach as far back")
	}
	full := heap()
	r.History = nil
	if used := full - heap(); used > limit || used < limit/3 {
		t.Errorf("a history of %d bytes takes %d", limit, used)
	}
	runtime.KeepAlive(r)
}

func TestEveryFieldThatChangesIsNamed(t *testing.T) {
	example := func() state.Spec {
		one := []netip.Addr{netip.MustParseAddr("10.0.0.1")}
		return state.Spec{
			Ports: []state.PortSpec{{Protocol: state.TCP, Port: 80}}, Conflicts: []state.Socket{{Addr: one[0], Protocol: state.TCP}},
			Families: []state.Addresses{{
				ClusterIP: one[0], ExternalIPs: slices.Clone(one), LoadBalancerIPs: slices.Clone(one), HostIPs: slices.Clone(one),
				SourceRanges: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")},
			}},
		}
	}
	for path, changed := range vary.Each(example) {
		// The view adds the first two, and a Service with source ranges is always restricted.
		derived := strings.Contains(path, "Conflicts") || strings.Contains(path, "HostIPs") || strings.Contains(path, "Restricted")
		if got := changedFields(&objects.Service{Spec: example()}, &objects.Service{Spec: changed}); len(got) == 0 && !derived {
			t.Errorf("a change of Spec%s is not named", path)
		}
	}
}

func TestOnlyStatesThatLastAreRecorded(t *testing.T) {
	const inSync, behind, disconnected = pb.NodeState_NODE_STATE_IN_SYNC, pb.NodeState_NODE_STATE_BEHIND, pb.NodeState_NODE_STATE_DISCONNECTED
	h, now := New(DefaultBytes), time.Now().Add(-time.Hour)
	stay := func(looks int, state pb.NodeState, lag time.Duration) {
		for range looks {
			now = now.Add(minLookGap)
			h.look(Fleet{Nodes: []*pb.NodeStatus{{Name: "a", State: state, Lag: durationpb.New(lag)}, {Name: "b", State: state}}}, now)
		}
	}
	stay(1, pb.NodeState_NODE_STATE_NO_AGENT, 0)
	stay(4, inSync, 0)
	stay(2, disconnected, 0)
	stay(4, behind, time.Second)
	stay(4, behind, time.Minute)
	stay(4, inSync, 0)
	stay(4, disconnected, 0)
	var got []string
	for _, e := range h.Select(&pb.HistoryRequest{}).GetEntries() {
		got = append(got, fmt.Sprint(e.GetStateChange().GetNodes(), " ", e.GetStateChange().GetAfter()))
	}
	if want := []string{"[a] behind", "[a] in sync", "[a b] disconnected"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
