package feed

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// replica is a view and its feed.
type replica struct {
	*Feed
	view *view.View
}

func newReplica(logBytes int, first objects.Batch) replica {
	r := replica{New(logBytes), view.New(view.Options{})}
	r.publish(first)
	return r
}

func (r replica) publish(batch objects.Batch) {
	r.Publish(r.view.Apply(batch), batch.Versions, batch.Triggers)
}

// agent is an agent without a kernel or a network.
type agent struct {
	t       testing.TB
	node    string
	view    state.View
	cursor  *Cursor
	resumes int
}

// connect resumes from whatever the agent holds, and returns the bytes sent.
func (f *agent) connect(r replica) int {
	if f.cursor != nil {
		f.cursor.Close()
	}
	f.cursor = r.Open(f.node)
	return f.resume(new(f.view.Digests()))
}

func (f *agent) resume(held *state.Digests) int {
	snapshot, holdings := f.cursor.Snapshot(), Holdings{Digests: held}
	for _, level := range snapshot.ToCompare(held) {
		holdings.Sums[level] = f.view[level].BucketSums()
	}
	return f.apply(snapshot.Update(holdings))
}

// catchUp takes all that is waiting, and returns the bytes sent.
func (f *agent) catchUp() (size int) {
	for {
		select {
		case <-f.cursor.Woken():
		default:
			return size
		}
		if update, ok := f.cursor.Next(); !ok {
			f.resumes++
			size += f.resume(nil)
		} else if len(update.Messages) > 0 {
			size += f.apply(update)
		}
	}
}

func (f *agent) apply(sent Update) (size int) {
	f.t.Helper()
	update := f.view.Begin()
	for i, message := range sent.Messages {
		var response pb.WatchResponse
		err := proto.Unmarshal(message.Materialize(), &response)
		for _, patch := range response.GetPatches() {
			if err == nil {
				err = update.Add(patch)
			}
		}
		if last := i == len(sent.Messages)-1; err != nil || message.Len() > 3*state.PatchBytes || (response.GetCommit() != nil) != last {
			f.t.Fatalf("%s: message %d of %d, with %d bytes and commit %v: %v", f.node, i+1, len(sent.Messages), message.Len(), response.GetCommit(), err)
		}
		size += message.Len()
	}
	if err := update.Commit(nil); err != nil {
		f.t.Fatal(err)
	}
	return size
}

// facts describes the agent's view as world.naive does.
func (f *agent) facts() (facts []string) {
	for name := range f.view[state.Cluster].All() {
		for _, family := range state.Families {
			service, err := f.view.Stack(name).Resolve(family)
			if err != nil {
				f.t.Fatal(err)
			} else if service == nil {
				continue
			}
			for _, addr := range service.HostIPs {
				facts = append(facts, fmt.Sprintf("%s host %s", name, addr))
			}
			for _, p := range service.Ports {
				for _, frontend := range p.Frontends {
					facts = append(facts, fmt.Sprintf("%s:%s frontend %s %s/%s", name, p.Name, frontend.Kind, frontend.AddrPort(), frontend.Protocol))
				}
				local := map[bool]string{false: "local", true: "draining"}[p.LocalDraining]
				stillServing := slices.DeleteFunc(p.Serving.Slice(), p.Cluster.Has)
				for role, set := range map[string][]netip.AddrPort{"cluster": p.Cluster.Slice(), local: p.Local.Slice(), "still serving": stillServing} {
					for _, target := range set {
						facts = append(facts, fmt.Sprintf("%s:%s %s %s", name, p.Name, role, target))
					}
				}
			}
		}
	}
	slices.Sort(facts)
	return facts
}

// Agents lag, fall off a short log, change zone and move between replicas
// that merge changes differently. Whenever one has caught up, it must have what
// the naive twin works out, and the digests of a replica that has just started.
func TestSnapshotPlusDeltasEqualsTheNaiveView(t *testing.T) {
	resumes, facts, stoodIn, heldBack := 0, 0, 0, 0
	for seed := range uint64(30) {
		w := newWorld(seed)
		replicas := []replica{newReplica(DefaultLogBytes, objects.Batch{}), newReplica(3000, objects.Batch{})}
		var agents []*agent
		for _, node := range append([]string{"stranger"}, nodeNames...) {
			agents = append(agents, &agent{t: t, node: node})
			agents[len(agents)-1].connect(pick(w, replicas...))
		}
		for step := range 60 {
			batch := w.change()
			replicas[0].publish(batch)
			replicas[1].publish(objects.Batch{Slices: batch.Slices})
			replicas[1].publish(objects.Batch{Services: batch.Services, Nodes: batch.Nodes})
			fresh := newReplica(0, w.listing())
			for _, f := range agents {
				switch w.IntN(8) {
				case 0, 1, 2, 3:
					continue
				case 4:
					f.connect(pick(w, replicas...))
				default:
					f.catchUp()
				}
				want := w.naive(f.node)
				if got := f.facts(); !slices.Equal(want, got) {
					t.Fatalf("seed %d, step %d, node %s (-naive +followed):\n%s", seed, step, f.node, cmp.Diff(want, got))
				}
				if v, _, _ := fresh.View(f.node); v.Digests() != f.view.Digests() {
					t.Fatalf("seed %d, step %d, node %s: the digests differ from a new replica's", seed, step, f.node)
				}
				facts += len(want)
			}
		}
		for _, f := range agents {
			resumes += f.resumes
		}
		stoodIn, heldBack = stoodIn+w.stoodIn, heldBack+w.heldBack
	}
	if resumes < 100 || facts < 10000 || stoodIn < 100 || heldBack < 30 {
		t.Errorf("only %d resumes, %d facts, %d stand-ins and %d that source ranges forbid were exercised", resumes, facts, stoodIn, heldBack)
	}
}

func serviceName(i int) state.Name { return state.Name(fmt.Sprintf("default/service-%d", i)) }

// sliceOf returns Service i's slice, with one endpoint unready unless that is -1.
func sliceOf(i, endpoints, unready int) objects.Batch {
	slice := &objects.Slice{Name: serviceName(i), Service: serviceName(i), Ports: []objects.SlicePort{{Name: "http", Protocol: state.TCP, Port: 8080}}}
	for e := range endpoints {
		n := i*endpoints + e
		slice.Endpoints = append(slice.Endpoints, objects.Endpoint{
			Addr: netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)}), Node: fmt.Sprint("node-", n%1000), Ready: e != unready,
		})
	}
	return objects.Batch{Slices: map[state.Name]*objects.Slice{slice.Name: slice}}
}

func uniform(services, endpoints int) objects.Batch {
	batch := objects.Batch{Services: map[state.Name]*objects.Service{}, Slices: map[state.Name]*objects.Slice{}}
	for i := range services {
		batch.Slices[serviceName(i)] = sliceOf(i, endpoints, -1).Slices[serviceName(i)]
		batch.Services[serviceName(i)] = &objects.Service{Name: serviceName(i), Spec: state.Spec{
			Ports:    []state.PortSpec{{Name: "http", Protocol: state.TCP, Port: 80}},
			Families: []state.Addresses{{ClusterIP: netip.AddrFrom4([4]byte{172, 16, byte(i >> 8), byte(i)})}},
		}}
	}
	return batch
}

func TestAResumeCostsWhatDiffers(t *testing.T) {
	r, f := newReplica(DefaultLogBytes, uniform(5000, 10)), &agent{t: t, node: "node-1"}
	whole := f.connect(r)
	if equal := f.connect(r); equal > 100 {
		t.Errorf("an equal view cost %d bytes", equal)
	}
	r.publish(sliceOf(7, 10, 3))
	if one := f.connect(r); one > whole/100 {
		t.Errorf("one missed change cost %d bytes, of %d for the whole view", one, whole)
	}
}

func TestAChangeWakesOnlyThoseItConcerns(t *testing.T) {
	r, concerned, other := newReplica(DefaultLogBytes, uniform(2, 2)), &agent{t: t, node: "n1"}, &agent{t: t, node: "n2"}
	concerned.connect(r)
	other.connect(r)
	applied := r.Stats().Revision
	r.publish(objects.Batch{Nodes: map[string]*objects.Node{"n1": {Node: state.Node{Name: "n1"}}}})
	r.publish(sliceOf(0, 2, -1)) // as it was
	if _, behind := other.cursor.OldestAfter(applied); behind || other.catchUp() != 0 {
		t.Error("another node's change reached this one")
	}
	if _, behind := concerned.cursor.OldestAfter(applied); !behind || concerned.catchUp() == 0 {
		t.Error("the node's own change did not reach it")
	}
	if _, behind := concerned.cursor.OldestAfter(applied); !behind {
		t.Error("a change that was sent, but not applied, does not count as waiting")
	}
	if got := r.Stats().Revision; got != applied+1 {
		t.Errorf("one real change made %d revisions", got-applied)
	}
}

func TestTheLogStaysWithinItsBound(t *testing.T) {
	const bound = 20 << 10
	r, frozen := newReplica(bound, uniform(10, 10)), &agent{t: t, node: "node-1"}
	frozen.connect(r)
	for i := range 1000 {
		if r.publish(sliceOf(i%10, 10, i%7)); r.Stats().LogBytes > bound {
			t.Fatalf("the log has %d bytes", r.Stats().LogBytes)
		}
	}
	frozen.catchUp()
	if want, _, _ := r.View(frozen.node); frozen.resumes != 1 || frozen.view.Digests() != want.Digests() {
		t.Errorf("after %d resumes the digests are %s, want %s", frozen.resumes, frozen.view.Digests(), want.Digests())
	}
}

// BenchmarkOneChange measures a slice's change from the store to the bytes that a stream
// sends, which must depend neither on the number of Services nor on the size of one.
func BenchmarkOneChange(b *testing.B) {
	for _, size := range []struct{ services, slices, endpoints int }{{1000, 1000, 10}, {10000, 10000, 10}, {1, 5, 100}, {1, 500, 100}} {
		b.Run(fmt.Sprintf("services=%d/endpoints=%d", size.services, size.slices/size.services*size.endpoints), func(b *testing.B) {
			slice := func(i, unready int) objects.Batch {
				batch := sliceOf(i, size.endpoints, unready)
				batch.Slices[serviceName(i)].Service = serviceName(i % size.services)
				return batch
			}
			all := uniform(size.services, 0)
			for i := range size.slices {
				maps.Copy(all.Slices, slice(i, -1).Slices)
			}
			r := newReplica(DefaultLogBytes, all)
			cursor := r.Open("node-1")
			cursor.Snapshot()
			var changes []objects.Batch
			for i := range min(size.slices, 500) * 2 {
				changes = append(changes, slice(i/2*size.slices/min(size.slices, 500), -(i%2)))
			}
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				r.publish(changes[i%len(changes)])
				if update, _ := cursor.Next(); len(update.Messages) != 1 {
					b.Fatalf("got %d messages", len(update.Messages))
				}
			}
		})
	}
}

// An IP counts as picked exactly if the naive twin gives it new connections on some node.
func TestAnIPIsPickedOnlyWhereTheNaiveViewSendsToIt(t *testing.T) {
	picks := map[bool]int{}
	for seed := range uint64(20) {
		w := newWorld(seed)
		r := newReplica(DefaultLogBytes, objects.Batch{})
		for step := range 40 {
			batch := w.change()
			for name, s := range batch.Services {
				if s != nil && w.IntN(2) == 0 {
					w.services[name].Spec.InternalTrafficPolicy, s.Spec.InternalLocal = new(corev1.ServiceInternalTrafficPolicyLocal), true
				}
			}
			r.publish(batch)
			addr := netip.MustParseAddr(w.ip(w.IntN(3) == 0))
			var want []state.Name
			for _, node := range append([]string{"stranger"}, nodeNames...) {
				for _, fact := range w.naive(node) {
					words := strings.Fields(fact)
					name, _, _ := strings.Cut(words[0], ":")
					isLocal := (words[1] == "local" || words[1] == "draining") && w.services[state.Name(name)].Spec.InternalTrafficPolicy != nil
					if (words[1] == "cluster" || isLocal) && netip.MustParseAddrPort(words[2]).Addr() == addr {
						want = append(want, state.Name(name))
					}
				}
			}
			slices.Sort(want)
			if _, got := r.view.ServicesOf(addr); !slices.Equal(got, slices.Compact(want)) {
				t.Fatalf("seed %d, step %d: %s is picked by %v, want %v", seed, step, addr, got, want)
			}
			picks[len(want) > 0]++
		}
	}
	if min(picks[true], picks[false]) < 100 {
		t.Errorf("only %d IPs were picked, and %d were not", picks[true], picks[false])
	}
}
