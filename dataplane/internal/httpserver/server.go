// Package httpserver runs the agent's health, metrics and status servers, and
// shares their ports with kube-proxy. Its pages only read the agent's state.
package httpserver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/health"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Options say where to listen and what to serve. dataplane.Config describes the settings.
type Options struct {
	HealthzAddress, MetricsAddress, StatusAddress string
	BindHardFail                                  bool
	OtherPages                                    http.Handler

	Node      string
	Mode      modes.Mode
	Desired   *desired.State
	Health    health.Checker
	KubeProxy *takeover.Monitor
	// Stale reports whether no replica has vouched for the view of late.
	Stale func() bool
	// FaultChanged is called when a server's Fault has something new.
	FaultChanged func()
	Log          *zap.Logger
	Registry     *prometheus.Registry
}

// Server is one of the agent's own servers.
type Server struct {
	*Options
	kind          pb.ListenerFault_Kind
	port          takeover.Port // zero if kube-proxy has no such server
	flag, address string
	handler       http.Handler
	fault         atomic.Pointer[pb.ListenerFault]
}

// New returns the servers, which do nothing until Run.
func New(o *Options) []*Server {
	return []*Server{
		{Options: o, kind: pb.ListenerFault_KIND_HEALTH, port: takeover.HealthPort, flag: "--healthz-bind-address", address: o.HealthzAddress, handler: o.Health.Probes(o.Registry)},
		{Options: o, kind: pb.ListenerFault_KIND_METRICS, port: takeover.MetricsPort, flag: "--metrics-bind-address", address: o.MetricsAddress, handler: o.metricsPages()},
		{Options: o, kind: pb.ListenerFault_KIND_METRICS, flag: "--status-bind-address", address: o.StatusAddress, handler: o.statusPages()},
	}
}

// Fault says why the server is not listening. It is nil if it is, or if kube-proxy is the reason.
func (s *Server) Fault() *pb.ListenerFault { return s.fault.Load() }

// Run keeps the server listening until ctx ends, except while its port is left to kube-proxy.
func (s *Server) Run(ctx context.Context) error {
	if s.address == "" {
		return nil
	}
	if s.BindHardFail {
		// At the start a port that is taken is fatal, even if kube-proxy has it.
		listener, err := net.Listen("tcp", s.address)
		if err != nil {
			return fmt.Errorf("%s: %w", s.flag, err)
		}
		_ = listener.Close()
	}
	for s.KubeProxy.Await(ctx, func(status takeover.Status) bool { return !status.Reserves(s.port) }) {
		err := s.listen(ctx)
		if err == nil {
			continue
		}
		switch err = fmt.Errorf("%s: %w", s.flag, err); {
		case errors.Is(err, syscall.EADDRINUSE) && s.KubeProxy.Status().MayHold(s.port):
			s.clearFault()
		case s.BindHardFail:
			return err
		case s.fault.Swap(&pb.ListenerFault{Kind: s.kind, Cause: state.ReportText(err.Error())}) == nil:
			s.Log.Error("Cannot listen; trying again every second", zap.Error(err))
			s.FaultChanged()
		}
		pause.For(ctx, health.BindRetry)
	}
	return nil
}

// listen serves until ctx ends or the port is reserved for kube-proxy.
func (s *Server) listen(ctx context.Context) error {
	listener, err := net.Listen("tcp", s.address)
	if err != nil {
		return err
	}
	s.clearFault()
	var watcher sync.WaitGroup
	defer watcher.Wait()
	ctx, release := context.WithCancel(ctx)
	defer release()
	watcher.Go(func() {
		s.KubeProxy.Await(ctx, func(status takeover.Status) bool { return status.Reserves(s.port) })
		release()
	})
	return program.ServeHTTP(ctx, listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// The search for kube-proxy needs only this header, and must not count as a probe.
		w.Header().Set("Server", takeover.ServerHeader)
		if r.UserAgent() != takeover.UserAgent {
			s.handler.ServeHTTP(w, r)
		}
	}))
}

func (s *Server) clearFault() {
	if s.fault.Swap(nil) != nil {
		s.FaultChanged()
	}
}
