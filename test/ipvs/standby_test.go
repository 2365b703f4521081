//go:build integration && fullkernel

package ipvs

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/program"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// During a rollback kube-proxy forwards, but the agent still has the ports that load balancers ask.
func TestAnAgentThatGivesWayToKubeProxyKeepsItsNodeInLoadBalancers(t *testing.T) {
	const syncPeriod = time.Second
	s := newStage(t)
	service := objects.NewService("web").LoadBalancer().ExternalLocal()
	s.Apply(service.Backed()...)
	s.start("--metrics-bind-address=127.0.0.1:10259", "--ipvs-sync-period="+syncPeriod.String())

	listener, err := s.node.Net.Listen("tcp", fmt.Sprint("127.0.0.1:", proxy.MetricsPort))
	harness.Must(t, err)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	go func() {
		_ = program.ServeHTTP(ctx, listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "ipvs") }))
	}()
	harness.Inspect(t, s.ControlPlanes[0].Address).AwaitState(s.node.Name, pb.NodeState_NODE_STATE_FAILING)
	s.Apply(service.BackedBy(s.a)...)

	gaveWay := time.Now()
	harness.Eventually(t, func() error {
		if time.Since(gaveWay) < 3*syncPeriod {
			return errors.New("a stuck node would not have failed its health check yet")
		}
		_, nodeErr := s.node.GetOK(ctx, fmt.Sprintf("http://127.0.0.1:%d/healthz", proxy.HealthPort))
		_, serviceErr := s.node.GetOK(ctx, fmt.Sprintf("http://127.0.0.1:%d/", service.Spec.HealthCheckNodePort))
		return errors.Join(nodeErr, serviceErr)
	})
}
