package drain

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/wake"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// ownAddress stands for this replica among the addresses of the others.
	ownAddress = ""
	// A replica is asked pollsPerRound times in a round, and at most once in minPollGap.
	pollsPerRound = 4
	minPollGap    = 20 * time.Millisecond
	checkTimeout  = 2 * time.Second
	retryGap      = 250 * time.Millisecond
	// idleTimeout is how long a connection is kept for the next pod.
	idleTimeout = 30 * time.Second
)

// poller keeps asking one replica while anything is waited for. Each has its own
// goroutine, so that a replica that hangs delays no other.
type poller struct {
	address string
	woken   wake.Signal
}

// currentPollers returns one for each replica, and starts those that are lacking. It needs the lock.
func (s *Service) currentPollers() (all []*poller) {
	for _, address := range append(s.Peers.Others(), ownAddress) {
		if s.pollers[address] == nil {
			p := &poller{address, wake.New()}
			s.pollers[address] = p
			s.Spawn(func(ctx context.Context) { s.poll(ctx, p) })
		}
		all = append(all, s.pollers[address])
	}
	return all
}

type checkFunc func(context.Context, *pb.CheckGoneRequest) (*pb.CheckGoneResponse, error)

// connect calls f with a way to ask one replica.
func (s *Service) connect(address string, f func(checkFunc) error) error {
	if address == ownAddress {
		return f(func(_ context.Context, request *pb.CheckGoneRequest) (*pb.CheckGoneResponse, error) {
			return s.Check(request), nil
		})
	}
	return s.Peers.Call(address, func(client pb.PeerClient) error {
		return f(func(ctx context.Context, request *pb.CheckGoneRequest) (*pb.CheckGoneResponse, error) {
			ctx, cancel := context.WithTimeout(ctx, checkTimeout)
			defer cancel()
			return client.CheckGone(ctx, request)
		})
	})
}

func (s *Service) poll(ctx context.Context, p *poller) {
	for asked := s.next(ctx, p, 0); asked != nil; asked = s.next(ctx, p, retryGap) {
		err := s.connect(p.address, func(check checkFunc) error {
			for ; asked != nil; asked = s.next(ctx, p, max(minPollGap, s.Round()/pollsPerRound)) {
				request := &pb.CheckGoneRequest{}
				for _, w := range asked {
					for _, addr := range w.addrs {
						request.Addresses = append(request.Addresses, addr.AsSlice())
					}
				}
				response, err := check(ctx, request)
				if err != nil {
					return err
				}
				s.record(p.address, asked, response, nil)
			}
			return nil
		})
		if err == nil {
			return
		}
		s.record(p.address, asked, nil, err)
	}
}

// next returns the waiters after a pause, as soon as there are any. It returns nil once it has retired the poller.
func (s *Service) next(ctx context.Context, p *poller, gap time.Duration) []*waiter {
	for idle := false; pause.For(ctx, gap); gap = 0 {
		s.mu.Lock()
		waiters := slices.Collect(maps.Keys(s.waiters))
		retired := (idle && len(waiters) == 0) || (p.address != ownAddress && !slices.Contains(s.Peers.Others(), p.address))
		if retired {
			delete(s.pollers, p.address)
		}
		s.mu.Unlock()
		if retired {
			return nil
		} else if len(waiters) > 0 {
			return waiters
		}
		select {
		case <-p.woken:
		case <-time.After(idleTimeout):
			idle = true
		case <-ctx.Done():
		}
	}
	return nil
}
