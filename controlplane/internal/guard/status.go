package guard

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/zeebo/xxh3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// noticeDelay lets a burst of changes end, and keeps quiet about a hold that only bridges two watches.
	noticeDelay = time.Second
	maxListed   = 20
)

// Notice is news of a hold, or of the start of an outage.
type Notice struct {
	Hold  *pb.Hold
	Ended bool
	// Service is the one whose slices have vanished, at the start of such a hold.
	Service *objects.Service
	Outage  *pb.Outage
}

func (g *Guard) newHold(reason pb.Hold_Reason, subject string, endpoints int, left time.Duration) *pb.Hold {
	return &pb.Hold{Reason: reason, Subject: subject, Endpoints: uint32(endpoints), TimeLeft: durationpb.New(max(left, 0)), Enforced: g.mode == Hold}
}

func (g *Guard) describeLapse(l *lapse, now time.Time) *pb.Hold {
	end := l.began.Add(lastEndpointDelay)
	if l.explained() {
		end = l.end()
	}
	return g.newHold(l.reason, l.kubelet.name, 1, end.Sub(now))
}

// describeKubelet returns nil if no endpoint is held on its account.
func (g *Guard) describeKubelet(k *kubelet, now time.Time) *pb.Hold {
	var last *lapse
	count := 0
	for l := range k.lapses {
		if l.explained() {
			if count++; last == nil || l.until.After(last.until) {
				last = l
			}
		}
	}
	if last == nil {
		return nil
	}
	return g.newHold(last.reason, k.name, count, last.end().Sub(now))
}

func (g *Guard) describeLoss(key lossKey, l *loss, now time.Time) *pb.Hold {
	count := 0
	for _, d := range l.deleted {
		for i := range d.slice.Endpoints {
			if d.slice.Endpoints[i].Usable() {
				count++
			}
		}
	}
	return g.newHold(pb.Hold_REASON_SLICES_VANISHED, string(key.service), count, l.until.Sub(now))
}

// Status returns nil if there is no hold and no outage.
func (g *Guard) Status(now time.Time) *pb.GuardStatus {
	g.mu.Lock()
	defer g.mu.Unlock()
	status, services := &pb.GuardStatus{Outage: g.outage.describe(now)}, map[state.Name]bool{}
	for k := range g.lapsed {
		for l := range k.lapses {
			if l.explained() {
				addr := l.ready.Addr.As16()
				status.Digest, services[l.service] = status.GetDigest()+xxh3.HashSeed(addr[:], xxh3.HashString(string(l.slice))), true
			}
		}
		if hold := g.describeKubelet(k, now); hold != nil {
			status.Holds = append(status.Holds, hold)
		}
	}
	for key, l := range g.losses {
		if l.held() {
			status.Holds, services[key.service] = append(status.Holds, g.describeLoss(key, l, now)), true
			for name := range l.deleted {
				status.Digest += xxh3.HashString(string(name))
			}
		}
	}
	if len(status.GetHolds()) == 0 && status.GetOutage() == nil {
		return nil
	}
	for _, hold := range status.GetHolds() {
		status.Endpoints += hold.GetEndpoints()
	}
	slices.SortFunc(status.Holds, func(a, b *pb.Hold) int {
		return cmp.Or(cmp.Compare(b.GetEndpoints(), a.GetEndpoints()), cmp.Compare(a.GetSubject(), b.GetSubject()))
	})
	status.Services, status.HoldCount = uint32(len(services)), uint32(len(status.GetHolds()))
	status.Holds = status.Holds[:min(len(status.Holds), maxListed)]
	return status
}

// Holds is what the guard holds of one Service, or would hold.
type Holds struct {
	// Slices are the Service's as the view has them, and Deleted those that it would have. Both are sorted by name.
	Slices, Deleted []*objects.Slice
	ByAddr          map[netip.Addr]*pb.Hold
}

// Enforced returns the hold that lasts the longest, or nil if the view has the Service as the API does.
func (h Holds) Enforced() (longest *pb.Hold) {
	for _, hold := range h.ByAddr {
		if hold.GetEnforced() && hold.GetTimeLeft().AsDuration() >= longest.GetTimeLeft().AsDuration() {
			longest = hold
		}
	}
	return longest
}

// Holds lays the holds over a Service's slices, which are given as the API has them.
func (g *Guard) Holds(name state.Name, given []*objects.Slice, now time.Time) Holds {
	g.mu.Lock()
	defer g.mu.Unlock()
	h := Holds{ByAddr: map[netip.Addr]*pb.Hold{}}
	for _, slice := range given {
		for addr, l := range g.lapses[slice.Name] {
			if l.explained() || (l.held() && g.mode == Hold) {
				h.ByAddr[addr] = g.describeLapse(l, now)
			}
		}
		if g.mode == Hold {
			slice = g.withLapsesKept(slice)
		}
		h.Slices = append(h.Slices, slice)
	}
	for _, family := range state.Families {
		key := lossKey{name, family}
		if l := g.losses[key]; l != nil && l.held() {
			hold := g.describeLoss(key, l, now)
			for _, d := range l.deleted {
				h.Deleted = append(h.Deleted, d.slice)
				for _, e := range d.slice.Endpoints {
					if e.Usable() {
						h.ByAddr[e.Addr] = hold
					}
				}
			}
		}
	}
	if g.mode == Hold {
		h.Slices, h.Deleted = append(h.Slices, h.Deleted...), nil
	}
	for _, list := range [][]*objects.Slice{h.Slices, h.Deleted} {
		slices.SortFunc(list, func(a, b *objects.Slice) int { return cmp.Compare(a.Name, b.Name) })
	}
	return h
}
