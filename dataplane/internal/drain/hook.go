// Package drain answers pods' preStop hooks once a replica says that no node sends
// to them any more. It decides only how long to wait: the replicas work out the
// answer, and the back ends bring the kubelet's calls here.
package drain

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/wake"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// MaxHold bounds the timeout, and the minimum that a call can ask for.
	MaxHold = time.Hour
	// lastConnections is the time that a server gets to accept and answer the
	// connections that were opened just before the last node changed its rules.
	lastConnections = 250 * time.Millisecond
	// secondLook is the least time that the replica gets to answer again after a minimum hold.
	secondLook = 2 * time.Second
)

// outcome is why a hook was let go.
type outcome string

const (
	drained  outcome = "drained"
	timedOut outcome = "timeout"
	fellBack outcome = "fallback"
)

// verdict is an outcome and its explanation.
type verdict struct {
	outcome outcome
	// doubt is why the hook fell back to a fixed time.
	doubt        string
	nodesLeftOut uint32
}

// Options configure a Hook.
type Options struct {
	Port    uint16
	Timeout time.Duration
	// IsHost reports whether an IP is the machine's own.
	IsHost func(netip.Addr) bool
	// FaultChanged is called when Fault has something new. It must not block.
	FaultChanged func()
	Log          *zap.Logger
	Metrics      prometheus.Registerer
}

// Hook is the calls that are waiting. It is a stream.Drains.
type Hook struct {
	Options
	changed wake.Signal
	held    *prometheus.HistogramVec
	faults  [len(state.Families)]atomic.Pointer[pb.ListenerFault]

	mu         sync.Mutex
	calls      map[netip.Addr]map[*call]struct{}
	answerable bool
}

// call is one container's hook.
type call struct {
	answer chan *pb.Drained
	// answerableChanged signals that Hook.answerable has.
	answerableChanged wake.Signal
}

func NewHook(options Options) *Hook {
	h := &Hook{Options: options, changed: wake.New(), calls: map[netip.Addr]map[*call]struct{}{}}
	h.held = metric.With(options.Metrics).NewHistogramVec(prometheus.HistogramOpts{
		Name: "switchyard_agent_drain_seconds", Help: "How long preStop hooks were held, by why they were let go.", Buckets: prometheus.ExponentialBuckets(0.25, 2, 9),
	}, []string{"outcome"})
	for _, o := range []outcome{drained, timedOut, fellBack} {
		h.held.WithLabelValues(string(o))
	}
	return h
}

func (h *Hook) Changed() <-chan struct{} { return h.changed }

func (h *Hook) Waiting() *pb.Draining {
	h.mu.Lock()
	defer h.mu.Unlock()
	waiting := &pb.Draining{}
	for addr := range h.calls {
		waiting.Addresses = append(waiting.Addresses, addr.String())
	}
	return waiting
}

func (h *Hook) Drained(answer *pb.Drained) {
	addr, _ := netip.ParseAddr(answer.GetAddress()) // nobody waits for an invalid one
	h.mu.Lock()
	defer h.mu.Unlock()
	for c := range h.calls[addr] {
		c.answer <- answer
	}
	delete(h.calls, addr)
	h.changed.Raise()
}

func (h *Hook) SetAnswerable(answerable bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if answerable == h.answerable {
		return
	}
	h.answerable = answerable
	h.changed.Raise()
	for _, calls := range h.calls {
		for c := range calls {
			c.answerableChanged.Raise()
		}
	}
}

func (h *Hook) isAnswerable() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.answerable
}

// join returns nil if too many pods are waiting.
func (h *Hook) join(addr netip.Addr) *call {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.calls[addr] == nil {
		if len(h.calls) == state.MaxDraining {
			return nil
		}
		h.calls[addr] = map[*call]struct{}{}
		h.changed.Raise()
	}
	c := &call{answer: make(chan *pb.Drained, 1), answerableChanged: wake.New()}
	h.calls[addr][c] = struct{}{}
	return c
}

func (h *Hook) leave(addr netip.Addr, c *call) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if delete(h.calls[addr], c); len(h.calls[addr]) == 0 {
		delete(h.calls, addr)
		h.changed.Raise()
	}
}

// hold returns when the pod with an IP may stop, or ctx ends. Whenever it finds that it
// cannot know, it waits for backend.DrainFallback from then on, within the limit.
func (h *Hook) hold(ctx context.Context, addr netip.Addr, limit time.Duration) verdict {
	var (
		v                 = verdict{outcome: fellBack}
		answer            <-chan *pb.Drained
		answerableChanged wake.Signal
	)
	if !addr.IsValid() || h.IsHost(addr) {
		v.doubt = "the address is no pod's own"
	} else if c := h.join(addr); c == nil {
		v.doubt = "too many pods are waiting"
	} else {
		defer h.leave(addr, c)
		answer, answerableChanged = c.answer, c.answerableChanged
		answerableChanged.Raise()
	}
	timeout, release := time.After(limit), time.After(backend.DrainFallback)
	for {
		select {
		case <-answerableChanged:
			v, release = verdict{outcome: timedOut}, nil
			if !h.isAnswerable() {
				v, release = verdict{outcome: fellBack, doubt: "no replica can answer"}, time.After(backend.DrainFallback)
			}
		case a := <-answer:
			answerableChanged = nil
			v, release = verdict{outcome: drained, nodesLeftOut: a.GetNodesLeftOut()}, time.After(lastConnections)
			if v.doubt = a.GetDoubt(); v.doubt != "" {
				v.outcome, release = fellBack, time.After(backend.DrainFallback)
			}
		case <-release:
			return v
		case <-timeout:
			return v
		case <-ctx.Done():
			return v
		}
	}
}
