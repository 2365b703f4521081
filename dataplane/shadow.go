package dataplane

import (
	"context"
	"fmt"
	"net"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/httpserver"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/report"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/stream"
	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// shadow follows the view and answers questions. It builds no part that could change the
// node: no back end, no checkpoint, no takeover, and no server on a port of kube-proxy's.
func (a *agent) shadow(ctx context.Context) error {
	streamOptions, err := a.streamOptions()
	if err != nil {
		return err
	}
	a.Logger.Info("Starting as a shadow, which changes nothing on this node",
		zap.String("version", program.Version()), zap.String("node", a.Node), zap.String("mode", a.mode.Name))
	desiredState := desired.New(desired.Snapshot{}, desired.Options{
		Started: a.started, WriteAhead: func(state.Versions, state.Digests) {}, ReportDue: a.reportDue.Raise, Metrics: a.registry,
	})
	reporter := &report.Shadow{Mode: a.mode.Name, Desired: desiredState, KubeProxy: a.kubeProxyAddresses(), ReportDue: a.reportDue.Raise}
	client := stream.New(desiredState, reporter, streamOptions)
	reporter.Examiner = a.examiner(desiredState, client)

	group, ctx := errgroup.WithContext(ctx)
	if a.StatusAddress != "" {
		listener, err := net.Listen("tcp", a.StatusAddress)
		if err != nil {
			return fmt.Errorf("--status-bind-address: %w", err)
		}
		group.Go(func() error {
			return program.ServeHTTP(ctx, listener, httpserver.ShadowPages(desiredState, a.registry))
		})
	}
	group.Go(func() error { reporter.Run(ctx); return nil })
	group.Go(func() error { client.Run(ctx); return nil })
	return group.Wait()
}
