package drain

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"google.golang.org/grpc/status"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// maxWaiters keeps a CheckGoneRequest, with two IPs for each, within a replica's limit.
const maxWaiters = 6000

// Result is how a wait ended.
type Result struct {
	// Gone says that no live node picks the IPs, on any replica that could be asked.
	Gone bool
	// Doubt says why other nodes still might.
	Doubt string
	// Live counts the nodes that were waited for, and LeftOut those without a live agent.
	Live, LeftOut int
	// Unless the IPs are gone, these name the Services that pick them, and the nodes that are late.
	PickedBy, Late []string
	// Unasked has the addresses of the replicas that could not be asked.
	Unasked []string
}

// waiter is one pod, or one call. The Service's lock guards it.
type waiter struct {
	addrs    []netip.Addr
	replicas map[string]*replicaState // by address
	// done is called once, with the lock held.
	done func(Result)
}

// replicaState is what one replica last said of a waiter's IPs.
type replicaState struct {
	response *pb.CheckGoneResponse
	err      error
	pickedBy []string
	// goneAt is a revision from which they have been absent, or 0.
	goneAt uint64
}

func (r *replicaState) passed() bool {
	return r.err != nil || r.response.GetIdle() || (r.goneAt != 0 && r.response.GetConfirmedRevision() >= r.goneAt)
}

// add needs the lock.
func (s *Service) add(addrs []netip.Addr, done func(Result)) *waiter {
	w := &waiter{addrs, map[string]*replicaState{}, done}
	if len(s.waiters) >= maxWaiters {
		done(Result{Doubt: fmt.Sprintf("the replica has %d waits under way, which is its limit", maxWaiters)})
		return w
	}
	s.waiters[w] = struct{}{}
	for _, p := range s.currentPollers() {
		p.woken.Raise()
	}
	return w
}

// record takes in what one replica has said of some waiters, and ends those that every replica has passed.
func (s *Service) record(address string, asked []*waiter, response *pb.CheckGoneResponse, err error) {
	picked := map[netip.Addr][]string{}
	for _, p := range response.GetPicked() {
		addr, _ := netip.AddrFromSlice(p.GetAddress()) // nobody waits for an invalid one
		picked[addr] = p.GetServices()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	pollers := s.currentPollers()
	for _, w := range asked {
		if _, waiting := s.waiters[w]; !waiting {
			continue
		}
		r := &replicaState{response: response, err: err}
		for _, addr := range w.addrs {
			r.pickedBy = append(r.pickedBy, picked[addr]...)
		}
		if len(r.pickedBy) == 0 {
			// The revisions of a replica that has restarted are unrelated.
			if last := w.replicas[address]; last != nil && last.response.GetInstance() == response.GetInstance() {
				r.goneAt = last.goneAt
			}
			r.goneAt = cmp.Or(r.goneAt, response.GetRevision())
		}
		w.replicas[address] = r
		if !slices.ContainsFunc(pollers, func(p *poller) bool { return w.replicas[p.address] == nil || !w.replicas[p.address].passed() }) {
			delete(s.waiters, w)
			result := w.result(pollers)
			result.Gone = true
			w.done(result)
		}
	}
}

func (w *waiter) result(pollers []*poller) (result Result) {
	counted, unasked := map[string]bool{}, ""
	for _, p := range pollers {
		switch r := w.replicas[p.address]; {
		case r == nil:
		case r.err != nil:
			unasked = fmt.Sprintf("replica %s cannot be asked: %s", p.address, status.Convert(r.err).Message())
			result.Unasked = append(result.Unasked, p.address)
		case !counted[r.response.GetInstance()]: // a replica may have two addresses
			counted[r.response.GetInstance()] = true
			result.Live += int(r.response.GetLiveNodes())
			if r.response.GetBesideKubeProxy() {
				result.Doubt = "kube-proxy serves some nodes"
			}
			if !r.passed() {
				result.PickedBy = append(result.PickedBy, r.pickedBy...)
			}
		}
	}
	wanted := 0
	if own := w.replicas[ownAddress]; own != nil {
		wanted = int(own.response.GetWantedNodes())
	}
	// A replica that cannot be asked matters only if some node may be with it.
	if result.LeftOut = max(wanted-result.Live, 0); result.LeftOut > 0 || wanted == 0 {
		result.Doubt = cmp.Or(unasked, result.Doubt)
	}
	slices.Sort(result.PickedBy)
	result.PickedBy = slices.Compact(result.PickedBy)
	return result
}

// Await returns when no live node picks an IP, or ctx ends.
func (s *Service) Await(ctx context.Context, addr netip.Addr) Result {
	ended := make(chan Result, 1)
	s.mu.Lock()
	w := s.add([]netip.Addr{addr}, func(result Result) { ended <- result })
	s.mu.Unlock()
	select {
	case result := <-ended:
		return result
	case <-ctx.Done():
	}
	s.mu.Lock()
	delete(s.waiters, w)
	result := w.result(s.currentPollers())
	s.mu.Unlock()
	for address, r := range w.replicas {
		if r.goneAt != 0 && !r.passed() {
			// The caller still learns that the time has run out, if a replica does not name its nodes.
			_ = s.connect(address, func(check checkFunc) error {
				response, err := check(context.WithoutCancel(ctx), &pb.CheckGoneRequest{NameNodesBefore: r.goneAt})
				result.Late = append(result.Late, response.GetLateNodes()...)
				return err
			})
		}
	}
	return result
}
