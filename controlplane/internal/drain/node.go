package drain

import (
	"cmp"
	"fmt"
	"net/netip"

	"golang.org/x/time/rate"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
	"github.com/switchyard-proxy/switchyard/internal/wake"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// podsPerSecond bounds how long one agent can keep the view from its publisher.
const podsPerSecond = 100

// Node is the pods that one agent asks about.
type Node struct {
	// Answered signals that Answers has something.
	Answered wake.Signal
	service  *Service
	name     string
	limiter  *rate.Limiter

	// The Service's lock guards these.
	waiters map[netip.Addr]*waiter
	answers []*pb.Drained
}

// ForNode returns a node's part, which must be given an empty list when its stream ends.
func (s *Service) ForNode(name string) *Node {
	return &Node{Answered: wake.New(), service: s, name: name, limiter: rate.NewLimiter(podsPerSecond, state.MaxDraining)}
}

// Set replaces the pods that are waited for. It has one caller at a time.
func (n *Node) Set(draining *pb.Draining) error {
	if len(draining.GetAddresses()) > state.MaxDraining {
		return fmt.Errorf("it names more than %d pods", state.MaxDraining)
	}
	added := map[netip.Addr]bool{}
	for _, text := range draining.GetAddresses() {
		addr, err := netip.ParseAddr(text)
		if err != nil {
			return fmt.Errorf("%.64q is not an IP", text)
		}
		added[addr] = true
	}
	s := n.service
	s.mu.Lock()
	for addr, w := range n.waiters {
		if !added[addr] {
			delete(n.waiters, addr)
			delete(s.waiters, w)
		}
		delete(added, addr)
	}
	s.mu.Unlock()
	for addr := range added {
		n.add(addr)
	}
	return nil
}

func (n *Node) add(addr netip.Addr) {
	var pod view.Pod
	s, allowed := n.service, n.limiter.Allow()
	if allowed {
		s.WithView(func(v *view.View, _ uint64) { pod = v.PodAt(n.name, addr) })
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case !allowed:
		n.answer(addr, Result{Doubt: fmt.Sprintf("the agent asks about more than %d pods a second", podsPerSecond)})
	case pod.Elsewhere:
		n.answer(addr, Result{Doubt: "that IP is an endpoint on another node"})
	default:
		w := s.add(pod.Addrs, func(result Result) {
			if pod.MayHaveAnother {
				result.Doubt = cmp.Or(result.Doubt, "the pod may be an endpoint in the other IP family")
			}
			n.answer(addr, result)
		})
		if _, waiting := s.waiters[w]; waiting {
			if n.waiters == nil {
				n.waiters = map[netip.Addr]*waiter{}
			}
			n.waiters[addr] = w
		}
	}
}

// answer needs the lock. It drops what an agent that does not read would pile up.
func (n *Node) answer(addr netip.Addr, result Result) {
	if delete(n.waiters, addr); len(n.answers) < 2*state.MaxDraining {
		n.answers = append(n.answers, &pb.Drained{Address: addr.String(), Doubt: state.ReportText(result.Doubt), NodesLeftOut: uint32(result.LeftOut)})
	}
	n.Answered.Raise()
}

// Answers returns those that have come since the last call.
func (n *Node) Answers() (answers []*pb.Drained) {
	n.service.mu.Lock()
	defer n.service.mu.Unlock()
	answers, n.answers = n.answers, nil
	return answers
}
