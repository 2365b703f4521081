package stream

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"go.uber.org/zap"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/switchyard-proxy/switchyard/internal/pause"
)

// searchPeriod is about how often the other replicas are asked while ours is stale.
const searchPeriod = 4 * time.Second

// betterReplica ends a stream in favour of the replica at that address.
type betterReplica string

func (b betterReplica) Error() string {
	return "the replica has lost the API server, and " + string(b) + " has not"
}

// setStale starts or stops the search for a better replica. The stream stays
// open meanwhile: if all are stale, this one is as good as any.
func (s *session) setStale(ctx context.Context, stale bool) {
	switch {
	case stale && s.stopSearch == nil:
		s.Log.Warn("The replica has lost the API server; looking for another", zap.String("replica", s.address))
		s.current.Store(new(time.Now().Add(-silenceTimeout)))
		ctx, s.stopSearch = context.WithCancel(ctx)
		s.background.Go(func() { s.search(ctx) })
	case !stale && s.stopSearch != nil:
		s.stopSearch()
		s.stopSearch = nil
	}
}

func (s *session) search(ctx context.Context) {
	for gap := rand.N(searchPeriod / 4); pause.For(ctx, gap); gap = searchPeriod/2 + rand.N(searchPeriod) {
		for _, address := range s.candidates(ctx, ending{}, false) {
			if address != s.address && s.serving(ctx, address) {
				s.end(betterReplica(address))
				return
			}
		}
	}
}

// Unreachable tries every replica that is known, and returns the addresses of those that do not serve.
func (c *Client) Unreachable(ctx context.Context) []string {
	const attempts = 3 // a busy replica may miss a short deadline
	return slices.DeleteFunc(slices.Clone(c.known()), func(address string) bool {
		for range attempts {
			if c.serving(ctx, address) {
				return true
			}
		}
		return false
	})
}

func (c *Client) serving(ctx context.Context, address string) bool {
	ctx, cancel := context.WithTimeout(ctx, minTimeout)
	defer cancel()
	conn, err := c.dial(ctx, address)
	if err != nil {
		return false
	}
	defer conn.Close()
	response, _ := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{})
	return response.GetStatus() == healthpb.HealthCheckResponse_SERVING
}
