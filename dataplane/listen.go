package dataplane

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"syscall"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/health"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/program"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// httpServer is one of the agent's own servers.
type httpServer struct {
	kind    pb.ListenerFault_Kind
	port    takeover.Port // zero if kube-proxy has no such server
	flag    string
	address string
	handler http.Handler
	failure atomic.Pointer[string] // why it is not listening, unless kube-proxy is the reason
}

func (s *httpServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Server", takeover.ServerHeader)
	if r.UserAgent() != takeover.UserAgent {
		s.handler.ServeHTTP(w, r)
	}
}

// serve keeps a server listening until ctx ends, except while its port is left to kube-proxy.
func (a *agent) serve(ctx context.Context, server *httpServer) error {
	if server.address == "" {
		return nil
	}
	if a.config.BindHardFail {
		// At the start a port that is taken is fatal, even if kube-proxy has it.
		listener, err := net.Listen("tcp", server.address)
		if err != nil {
			return fmt.Errorf("%s: %w", server.flag, err)
		}
		_ = listener.Close()
	}
	for a.kubeProxy.Await(ctx, func(s takeover.Status) bool { return !s.Reserves(server.port) }) {
		err := a.listen(ctx, server)
		switch {
		case err == nil:
			continue
		case errors.Is(err, syscall.EADDRINUSE) && a.kubeProxy.Status().MayHold(server.port):
			a.clearFailure(server)
		case a.config.BindHardFail:
			return err
		case server.failure.Swap(new(err.Error())) == nil:
			a.log.Error("Cannot listen; trying again every second", zap.Error(err))
			a.reportDue.raise()
		}
		pause.For(ctx, health.BindRetry)
	}
	return nil
}

// listen serves until ctx ends or the port is reserved for kube-proxy.
func (a *agent) listen(ctx context.Context, server *httpServer) error {
	listener, err := net.Listen("tcp", server.address)
	if err == nil {
		a.clearFailure(server)
		ctx, release := context.WithCancel(ctx)
		defer release()
		go func() {
			a.kubeProxy.Await(ctx, func(s takeover.Status) bool { return s.Reserves(server.port) })
			release()
		}()
		err = program.ServeHTTP(ctx, listener, server)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", server.flag, err)
	}
	return nil
}

func (a *agent) clearFailure(server *httpServer) {
	if server.failure.Swap(nil) != nil {
		a.reportDue.raise()
	}
}
