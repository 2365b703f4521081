package fleet

import (
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	interval   = 5 * time.Second
	history    = 15 * time.Minute
	maxSamples = 2000 // in one interval
)

// propagation remembers how long changes took to reach kernels.
type propagation struct {
	histogram prometheus.Histogram

	mu      sync.Mutex
	past    []*pb.Propagation
	start   time.Time // of the current interval
	count   int
	samples []time.Duration // drawn evenly from those counted
}

func (p *propagation) observe(now time.Time, took time.Duration) {
	p.histogram.Observe(took.Seconds())
	p.mu.Lock()
	defer p.mu.Unlock()
	if start := now.Truncate(interval); start.After(p.start) {
		p.past, p.start, p.count, p.samples = p.summarise(now), start, 0, p.samples[:0]
	}
	if p.count++; len(p.samples) < maxSamples {
		p.samples = append(p.samples, took)
	} else if i := rand.N(p.count); i < maxSamples {
		p.samples[i] = took
	}
}

func (p *propagation) recent() []*pb.Propagation {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.summarise(time.Now())
}

func (p *propagation) summarise(now time.Time) []*pb.Propagation {
	all := slices.Clone(p.past)
	if n := len(p.samples); n > 0 {
		slices.Sort(p.samples)
		all = append(all, &pb.Propagation{
			Start: timestamppb.New(p.start), Count: uint32(p.count),
			P50: durationpb.New(p.samples[n/2]), P99: durationpb.New(p.samples[n*99/100]),
		})
	}
	return slices.DeleteFunc(all, func(old *pb.Propagation) bool { return now.Sub(old.GetStart().AsTime()) > history })
}
