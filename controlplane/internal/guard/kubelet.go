package guard

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	maxKubeletHold = 10 * time.Minute
	// maxSilence allows for a report every ten seconds that another replica passes on. A machine
	// that is switched off has been silent for longer by the time that its Node is Unknown.
	maxSilence = 20 * time.Second
	// A kubelet that is back makes its Node ready first, and its pods only once its own watch has
	// caught up. It gets maxReturn for that, and at most maxBetweenPods after each pod.
	maxReturn      = time.Minute
	maxBetweenPods = 10 * time.Second
	// nodeWatchLag is how late the news of a Node may be, and still explain a lapse.
	nodeWatchLag = 30 * time.Second
	// lastEndpointDelay is how long a Service's last endpoints are kept for such news. Their
	// clients have nowhere else to go, so they lose nothing by it.
	lastEndpointDelay = 2 * time.Second
)

// kubelet is what is known of one Node's kubelet.
type kubelet struct {
	name string
	node *objects.Node // nil once the Node is gone
	// The Node was last Unknown from the resource version lostAt, which is 0 if it never
	// was, up to foundAt. It has been ready since the time found.
	lostAt, foundAt uint64
	found           time.Time
	// A held endpoint last turned ready again at this time and version.
	recovered   time.Time
	recoveredAt uint64
	// heard is when the agent last spoke.
	heard time.Time

	lapses map[*lapse]struct{}
	// heldSince is zero while none is held, and announced says that a Notice has gone out.
	heldSince time.Time
	announced bool
}

func (k *kubelet) is(status corev1.ConditionStatus) bool {
	return k.node != nil && k.node.Ready == status
}

// lapse is an endpoint that was ready, and has turned unready without terminating.
type lapse struct {
	slice, service state.Name
	kubelet        *kubelet
	ready          objects.Endpoint // as it was
	version        uint64           // of the slice that made it unready
	began, until   time.Time
	wasLast        bool
	// reason says why it is held. It is unspecified while the lapse is only remembered.
	reason pb.Hold_Reason
}

// explained reports whether the lapse has been put down to its kubelet.
func (l *lapse) explained() bool {
	return l.reason == pb.Hold_REASON_KUBELET_LOST || l.reason == pb.Hold_REASON_KUBELET_RETURNING
}

func (l *lapse) held() bool { return l.reason != pb.Hold_REASON_UNSPECIFIED }

// putNode returns the Node's kubelet. The version is for a Node that has none.
func (g *Guard) putNode(name string, node *objects.Node, version uint64, now time.Time) *kubelet {
	k := cmp.Or(g.kubelets[name], &kubelet{name: name})
	before := k.node
	if k.node = node; node == nil {
		delete(g.kubelets, name)
		return k
	}
	g.kubelets[name] = k
	switch version = cmp.Or(node.ReadySince, version); {
	case before != nil && before.Ready == node.Ready && before.ReadySince == node.ReadySince:
	case node.Ready == corev1.ConditionUnknown:
		k.lostAt = version
	case before == nil || before.Ready == corev1.ConditionUnknown:
		k.foundAt, k.found = version, now
	}
	return k
}

// versionOf places a flip without a version after the changes of its batch's Nodes.
func (g *Guard) versionOf(flip uint64) uint64 { return cmp.Or(flip, 2*g.batches+1) }

// lapsed reports whether an endpoint, which may be nil, is the unready form of one that was ready.
func lapsed(e, ready *objects.Endpoint) bool {
	return e != nil && !e.Ready && !e.Terminating && e.Addr == ready.Addr && e.Node == ready.Node && e.Pod == ready.Pod
}

func (g *Guard) beginLapses(old, next *objects.Slice, flips objects.Flips, now time.Time) (began []*lapse) {
	if len(flips) == 0 || old == nil || next == nil || old.Service != next.Service {
		return nil
	}
	for i := range next.Endpoints {
		e := &next.Endpoints[i]
		flip, flipped := flips[e.Addr]
		if !flipped || e.Ready || e.Terminating || g.kubelets[e.Node] == nil || g.lapses[next.Name][e.Addr] != nil {
			continue
		}
		if before := old.Find(e.Addr, i); before != nil && before.Ready && !before.Terminating && lapsed(e, before) {
			l := &lapse{
				slice: next.Name, service: next.Service, kubelet: g.kubelets[e.Node], ready: *before,
				version: g.versionOf(flip), began: now, until: now.Add(maxKubeletHold),
			}
			g.remember(l)
			began = append(began, l)
		}
	}
	return began
}

// endLapses forgets those of a slice whose endpoints have gone, terminate or are ready again.
func (g *Guard) endLapses(name state.Name, old, next *objects.Slice, flips objects.Flips, now time.Time) {
	ended := maps.Clone(g.lapses[name])
	if len(ended) > 0 && next != nil && next.Service == old.Service {
		for i := range next.Endpoints {
			e := &next.Endpoints[i]
			switch l := ended[e.Addr]; {
			case l == nil:
			case lapsed(e, &l.ready):
				delete(ended, e.Addr)
			case e.Ready && l.explained() && e.Pod == l.ready.Pod:
				if flip, flipped := flips[e.Addr]; flipped {
					l.kubelet.recovered, l.kubelet.recoveredAt = now, max(l.kubelet.recoveredAt, g.versionOf(flip))
				}
			}
		}
	}
	for _, l := range ended {
		g.forget(l)
	}
}

func (g *Guard) remember(l *lapse) {
	if g.lapses[l.slice] == nil {
		g.lapses[l.slice] = map[netip.Addr]*lapse{}
	}
	if l.kubelet.lapses == nil {
		l.kubelet.lapses = map[*lapse]struct{}{}
	}
	g.lapses[l.slice][l.ready.Addr], l.kubelet.lapses[l], g.lapsed[l.kubelet] = l, struct{}{}, struct{}{}
}

func (g *Guard) forget(l *lapse) {
	g.setReason(l, pb.Hold_REASON_UNSPECIFIED)
	delete(l.kubelet.lapses, l)
	if delete(g.lapses[l.slice], l.ready.Addr); len(g.lapses[l.slice]) == 0 {
		delete(g.lapses, l.slice)
	}
}

func (g *Guard) setReason(l *lapse, reason pb.Hold_Reason) {
	held := l.held()
	if l.reason = reason; held != l.held() {
		g.edited[l.slice] = true
	}
}

// judgeKubelet begins and ends the holds on one Node.
func (g *Guard) judgeKubelet(k *kubelet, now time.Time) {
	if len(k.lapses) > 0 {
		k.hear(g.lastHeard(k.name))
	}
	explained := false
	for l := range k.lapses {
		if reason, remembered := g.judge(l, now); remembered {
			g.setReason(l, reason)
			explained = explained || l.explained()
		} else if g.forget(l); !now.Before(l.until) {
			g.spent[holdID{l.slice, l.ready.Addr}] = now
		}
	}
	switch {
	case !explained:
		if k.announced {
			g.notices = append(g.notices, Notice{Hold: &pb.Hold{Reason: pb.Hold_REASON_KUBELET_LOST, Subject: k.name, Enforced: g.mode == Hold}, Ended: true})
		}
		k.heldSince, k.announced = time.Time{}, false
	case k.heldSince.IsZero():
		k.heldSince = now
	case !k.announced && now.Sub(k.heldSince) >= noticeDelay:
		k.announced = true
		g.notices = append(g.notices, Notice{Hold: g.describeKubelet(k, now)})
	}
	if len(k.lapses) == 0 {
		k.lapses = nil
		delete(g.lapsed, k)
	}
}

func (k *kubelet) hear(at time.Time) {
	if at.After(k.heard) {
		k.heard = at
	}
}

// judge says why a lapse is held, if it is. One that is not remembered is never held again.
func (g *Guard) judge(l *lapse, now time.Time) (_ pb.Hold_Reason, remembered bool) {
	k := l.kubelet
	if k.node == nil || k.node.Unguarded || !g.services[l.service].guarded() || now.Sub(k.heard) > maxSilence {
		return 0, false
	}
	// The versions say which came first at the API server, whichever watch was quicker.
	whileLost := (l.explained() || (k.lostAt != 0 && k.lostAt < l.version)) && (k.is(corev1.ConditionUnknown) || l.version < k.foundAt)
	switch age := now.Sub(l.began); {
	case whileLost && k.is(corev1.ConditionUnknown):
		return pb.Hold_REASON_KUBELET_LOST, now.Before(l.end())
	case whileLost || l.explained():
		return pb.Hold_REASON_KUBELET_RETURNING, whileLost && k.is(corev1.ConditionTrue) && now.Before(l.end())
	case l.wasLast && age < lastEndpointDelay && k.is(corev1.ConditionTrue):
		return pb.Hold_REASON_AWAITING_NODE, true
	default:
		return pb.Hold_REASON_UNSPECIFIED, age < nodeWatchLag
	}
}

// end returns when a hold for a lost or returning kubelet ends at the latest.
func (l *lapse) end() time.Time {
	k, ends := l.kubelet, []time.Time{l.until}
	if !k.is(corev1.ConditionUnknown) {
		if ends = append(ends, k.found.Add(maxReturn)); k.recoveredAt > l.version {
			ends = append(ends, slices.MaxFunc([]time.Time{k.found, k.recovered}, time.Time.Compare).Add(maxBetweenPods))
		}
	}
	return slices.MinFunc(ends, time.Time.Compare)
}

// withLapsesKept returns a slice, which may be nil, with its held endpoints as they were.
func (g *Guard) withLapsesKept(slice *objects.Slice) *objects.Slice {
	if slice == nil || len(g.lapses[slice.Name]) == 0 {
		return slice
	}
	kept := *slice
	kept.Endpoints = slices.Clone(slice.Endpoints)
	for i := range kept.Endpoints {
		if l := g.lapses[slice.Name][kept.Endpoints[i].Addr]; l != nil && l.held() && lapsed(&kept.Endpoints[i], &l.ready) {
			kept.Endpoints[i] = l.ready
		}
	}
	return &kept
}
