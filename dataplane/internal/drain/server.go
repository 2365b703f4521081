package drain

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Fault says why the hook is not listening, or is nil. The Hook may be nil.
func (h *Hook) Fault() *pb.ListenerFault {
	if h == nil {
		return nil
	}
	return cmp.Or(h.faults[state.IPv4].Load(), h.faults[state.IPv6].Load())
}

// Serve answers calls in one family until ctx ends. It listens on loopback, which pods cannot reach.
func (h *Hook) Serve(ctx context.Context, family state.Family) {
	address := net.TCPAddrFromAddrPort(netip.AddrPortFrom(family.Loopback(), h.Port))
	for gap := time.Duration(0); pause.For(ctx, gap); gap = time.Second {
		listener, err := net.ListenTCP("tcp", address)
		if err == nil {
			if h.faults[family].Swap(nil) != nil {
				h.FaultChanged()
			}
			h.serve(ctx, listener)
			continue
		}
		// A host that has turned a family off has no pods in it either.
		fault := &pb.ListenerFault{Kind: pb.ListenerFault_KIND_DRAIN, Cause: state.ReportText("--drain-port: " + err.Error())}
		if h.IsHost(family.Loopback()) && h.faults[family].Swap(fault) == nil {
			h.Log.Error("Cannot listen on --drain-port; trying again every second", zap.Error(err))
			h.FaultChanged()
		}
	}
}

type connectionKey struct{}

// serve lets the calls that are under way finish, since closing one would let its pod go at once.
func (h *Hook) serve(ctx context.Context, listener net.Listener) {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /drain", func(w http.ResponseWriter, r *http.Request) { h.answer(ctx, w, r) })
	server := &http.Server{
		Handler: mux, ReadHeaderTimeout: 10 * time.Second,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connectionKey{}, conn)
		},
	}
	// The kubelet would keep a connection for a pod that is about to go.
	server.SetKeepAlivesEnabled(false)
	stop := context.AfterFunc(ctx, func() { _ = listener.Close() })
	defer stop()
	_ = server.Serve(listener) // it ends with the listener, which the caller opens again
	_ = server.Shutdown(context.WithoutCancel(ctx))
}

// answer holds one call. running ends when the agent stops.
func (h *Hook) answer(running context.Context, w http.ResponseWriter, r *http.Request) {
	// If the agent dies, the kernel then ends the call with a reset. The rules drop
	// that, so the kubelet goes on waiting until its keep-alive probe is refused.
	conn := r.Context().Value(connectionKey{}).(*net.TCPConn)
	_ = conn.SetLinger(0)
	defer func() { _ = conn.SetLinger(-1) }()

	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(running, func() { time.AfterFunc(backend.DrainFallback, cancel) })()

	began := time.Now()
	dialled, _ := netip.ParseAddrPort(r.Host) // hold copes with an invalid address
	least, badMin := parseMin(r.URL.Query().Get("min"))
	v := h.hold(ctx, dialled.Addr().Unmap(), h.Timeout)
	// Nodes go back to a terminating pod if the Service's other pods leave meanwhile.
	if rest := least - time.Since(began); rest > 0 && pause.For(ctx, rest) && v.outcome == drained {
		v = h.hold(ctx, dialled.Addr().Unmap(), max(h.Timeout-least, secondLook))
	}

	took := time.Since(began)
	h.held.WithLabelValues(string(v.outcome)).Observe(took.Seconds())
	log := h.Log.With(zap.Stringer("pod", dialled.Addr()), zap.String("outcome", string(v.outcome)), zap.Duration("held", took))
	if badMin != nil {
		log.Warn("A preStop hook has a bad path, and got no minimum hold", zap.Error(badMin))
		http.Error(w, badMin.Error(), http.StatusBadRequest)
		return
	}
	log.Info("Letting a pod stop", zap.String("why", v.String()))
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	fmt.Fprintf(w, "%s: %s\n", v.outcome, v)
}

func parseMin(text string) (time.Duration, error) {
	least, err := time.ParseDuration(cmp.Or(text, "0"))
	if err != nil || least < 0 || least > MaxHold {
		return 0, fmt.Errorf("min is %.40q, and must be a time such as 10s, of at most %s", text, MaxHold)
	}
	return least, nil
}

func (v verdict) String() string {
	switch v.outcome {
	case timedOut:
		return "some node may still pick the pod"
	case fellBack:
		return v.doubt
	}
	return fmt.Sprintf("no live node picks the pod; nodes left out: %d", v.nodesLeftOut)
}
