package guard

import (
	"net/netip"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"k8s.io/apimachinery/pkg/types"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// endpointsPerMessage keeps a ListHoldsResponse far below gRPC's limit.
	endpointsPerMessage = 2000
	// minAdoptedTime keeps a replica that has just ended a hold from taking it back from one that is about to.
	minAdoptedTime = 2 * time.Second
	// spentMemory is more than a replica can be late without turning stale.
	spentMemory = time.Minute
)

// holdID names a held endpoint, or with no address a held slice.
type holdID struct {
	slice state.Name
	addr  netip.Addr
}

func (g *Guard) isSpent(id holdID) bool { return !g.spent[id].IsZero() }

// Export returns the holds for another replica to adopt.
func (g *Guard) Export(now time.Time) (parts []*pb.ListHoldsResponse) {
	g.mu.Lock()
	defer g.mu.Unlock()
	room := 0
	part := func(endpoints int) *pb.ListHoldsResponse {
		if room -= endpoints; room < 0 {
			parts, room = append(parts, &pb.ListHoldsResponse{}), endpointsPerMessage-endpoints
		}
		return parts[len(parts)-1]
	}
	for k := range g.lapsed {
		for l := range k.lapses {
			if l.explained() {
				p := part(1)
				p.Endpoints = append(p.Endpoints, encodeLapse(l, now))
			}
		}
	}
	for _, l := range g.losses {
		for _, d := range l.deleted {
			if l.held() {
				p := part(len(d.slice.Endpoints))
				p.Slices = append(p.Slices, encodeSlice(d.slice, l, now))
			}
		}
	}
	return parts
}

// Adopt takes over those of another replica's holds that this one's own objects
// bear out. They take effect at the next Apply.
func (g *Guard) Adopt(holds *pb.ListHoldsResponse, now time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.mode == Off {
		return
	}
	for _, held := range holds.GetEndpoints() {
		g.adoptLapse(held, now)
	}
	for _, held := range holds.GetSlices() {
		g.adoptSlice(held, now)
	}
}

func (g *Guard) adoptLapse(held *pb.HeldEndpoint, now time.Time) {
	ready, left := decodeEndpoint(held.GetEndpoint()), held.GetTimeLeft().AsDuration()
	slice, k := g.slices[state.Name(held.GetSlice())], g.kubelets[ready.Node]
	if slice == nil || k == nil || !lapsed(slice.Find(ready.Addr, 0), &ready) || g.isSpent(holdID{slice.Name, ready.Addr}) {
		return
	}
	// A later lapse of the same endpoint is one that the other replica has yet to see.
	own := g.lapses[slice.Name][ready.Addr]
	if own != nil && (own.explained() || (own.version > held.GetVersion() && own.version > k.foundAt && k.foundAt > held.GetVersion())) {
		return
	}
	l := &lapse{
		slice: slice.Name, service: slice.Service, kubelet: k, ready: ready, version: held.GetVersion(),
		began: now, until: now.Add(min(left, maxKubeletHold)), reason: pb.Hold_REASON_KUBELET_LOST,
	}
	k.hear(now.Add(-held.GetAgentSilence().AsDuration()))
	// A replica that has started since knows only that the Node was ready by then.
	if age := held.GetNodeReadyAge(); age != nil && k.lostAt == 0 {
		k.found = slices.MinFunc([]time.Time{k.found, now.Add(-age.AsDuration())}, time.Time.Compare)
	}
	if age := held.GetRecoveryAge(); age != nil && k.recoveredAt < held.GetRecoveryVersion() {
		k.recovered, k.recoveredAt = now.Add(-age.AsDuration()), held.GetRecoveryVersion()
	}
	var holds bool
	if l.reason, holds = g.judge(l, now); holds && l.end().Sub(now) >= minAdoptedTime {
		if own != nil {
			g.forget(own)
		}
		g.remember(l)
		g.edited[l.slice] = true
	}
}

func (g *Guard) adoptSlice(held *pb.HeldSlice, now time.Time) {
	slice, uid, left := decodeSlice(held), types.UID(held.GetServiceUid()), held.GetTimeLeft().AsDuration()
	key := lossKey{slice.Service, slice.Family}
	if !slice.Usable() || left < minAdoptedTime || !g.lacksSlices(key, uid) || g.slices[slice.Name] != nil || g.vanished[slice.Name] != nil ||
		g.isSpent(holdID{slice: slice.Name}) {
		return
	}
	l := g.losses[key]
	if l == nil || !l.held() {
		l = &loss{uid: uid, deleted: map[state.Name]deletion{}, since: now, until: now.Add(min(left, maxVanishedHold))}
		g.losses[key] = l
	}
	l.deleted[slice.Name] = deletion{slice, now.Add(left - maxVanishedHold)}
	g.vanished[slice.Name], g.edited[slice.Name] = slice, true
}

func encodeLapse(l *lapse, now time.Time) *pb.HeldEndpoint {
	k := l.kubelet
	held := &pb.HeldEndpoint{
		Slice: string(l.slice), Endpoint: encodeEndpoint(l.ready), Version: l.version,
		TimeLeft: durationpb.New(l.until.Sub(now)), AgentSilence: durationpb.New(now.Sub(k.heard)),
	}
	if l.reason == pb.Hold_REASON_KUBELET_RETURNING {
		held.NodeReadyAge = durationpb.New(now.Sub(k.found))
	}
	if k.recoveredAt > l.version {
		held.RecoveryAge, held.RecoveryVersion = durationpb.New(now.Sub(k.recovered)), k.recoveredAt
	}
	return held
}

func encodeEndpoint(e objects.Endpoint) *pb.SliceEndpoint {
	return &pb.SliceEndpoint{
		Address: e.Addr.AsSlice(), Node: e.Node, Pod: e.Pod, Ready: e.Ready, Serving: e.Serving, Terminating: e.Terminating, ForZones: e.ForZones, ForNodes: e.ForNodes,
	}
}

// decodeEndpoint leaves the address invalid if it cannot be read.
func decodeEndpoint(e *pb.SliceEndpoint) objects.Endpoint {
	addr, _ := netip.AddrFromSlice(e.GetAddress())
	return objects.Endpoint{
		Addr: addr, Node: e.GetNode(), Pod: e.GetPod(), Ready: e.GetReady(), Serving: e.GetServing(), Terminating: e.GetTerminating(),
		ForZones: e.GetForZones(), ForNodes: e.GetForNodes(),
	}
}

func encodeSlice(slice *objects.Slice, l *loss, now time.Time) *pb.HeldSlice {
	held := &pb.HeldSlice{Name: string(slice.Name), Service: string(slice.Service), ServiceUid: string(l.uid), TimeLeft: durationpb.New(l.until.Sub(now))}
	for _, port := range slice.Ports {
		held.Ports = append(held.Ports, &pb.SlicePort{Name: port.Name, Protocol: port.Protocol.Proto(), Port: uint32(port.Port)})
	}
	for _, e := range slice.Endpoints {
		held.Endpoints = append(held.Endpoints, encodeEndpoint(e))
	}
	return held
}

// decodeSlice leaves out what objects.NewSlice would.
func decodeSlice(held *pb.HeldSlice) *objects.Slice {
	slice := &objects.Slice{Name: state.Name(held.GetName()), Service: state.Name(held.GetService())}
	for _, port := range held.GetPorts() {
		if protocol, known := state.ProtocolFromProto(port.GetProtocol()); known && objects.ValidPort(int32(port.GetPort())) {
			slice.Ports = append(slice.Ports, objects.SlicePort{Name: port.GetName(), Protocol: protocol, Port: uint16(port.GetPort())})
		}
	}
	for _, encoded := range held.GetEndpoints() {
		e := decodeEndpoint(encoded)
		if len(slice.Endpoints) == 0 {
			slice.Family = state.FamilyOf(e.Addr)
		}
		if e.Addr.IsValid() && state.FamilyOf(e.Addr) == slice.Family {
			slice.Endpoints = append(slice.Endpoints, e)
		}
	}
	return slice
}
