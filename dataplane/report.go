package dataplane

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"syscall"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/health"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// ReportDue implements stream.Agent.
func (a *agent) ReportDue() <-chan struct{} { return a.reportDue }

// Report implements stream.Agent.
func (a *agent) Report() *pb.Report {
	report, isolated := a.inbox.report()
	report.Healthy = a.health().Healthy()
	unbound := map[state.Name]error{}
	for _, s := range a.syncers {
		maps.Copy(unbound, s.healthPorts.Faults())
	}
	if a.kubeProxy.Status().MayHoldPorts {
		maps.DeleteFunc(unbound, func(_ state.Name, err error) bool { return errors.Is(err, syscall.EADDRINUSE) })
	}
	addFaults(report, pb.ServiceFault_KIND_ISOLATED, isolated)
	addFaults(report, pb.ServiceFault_KIND_HEALTH_PORT, unbound)
	for _, server := range a.servers {
		if cause := server.failure.Load(); cause != nil {
			report.ListenerFaults = append(report.ListenerFaults, &pb.ListenerFault{Kind: server.kind, Cause: state.ReportText(*cause)})
		}
	}
	return report
}

func addFaults(report *pb.Report, kind pb.ServiceFault_Kind, causes map[state.Name]error) {
	report.FaultCount += uint32(len(causes))
	for _, name := range slices.Sorted(maps.Keys(causes)) {
		if len(report.Faults) < state.MaxFaults {
			report.Faults = append(report.Faults, &pb.ServiceFault{
				Service: state.ReportText(string(name)), Kind: kind, Cause: state.ReportText(causes[name].Error()),
			})
		}
	}
}

// report returns the families' progress as one, and the Services isolated in either.
func (in *inbox) report() (*pb.Report, map[state.Name]error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	applied, isolated := in.applied(), map[state.Name]error{}
	report := &pb.Report{AppliedDigests: applied.digests.Proto()}
	// Revisions mean something only to the replica that sent them.
	if in.newest.stream == in.stream {
		report.ReceivedRevision = in.newest.revision
	}
	if applied.stream == in.stream {
		report.AppliedRevision = applied.revision
	}
	var last progress
	for _, l := range in.lanes {
		if l.progress.lastSync.After(last.lastSync) {
			last = l.progress
			report.LastSyncAge, report.LastSyncDuration = durationpb.New(time.Since(last.lastSync)), durationpb.New(last.duration)
		}
		if since := l.unappliedSince(); !since.IsZero() {
			report.UnappliedAge = durationpb.New(max(time.Since(since), report.UnappliedAge.AsDuration()))
		}
		if err := l.progress.err; err != nil && report.Error == "" {
			report.Error = state.ReportText(l.family.String() + ": " + err.Error())
		}
		maps.Copy(isolated, l.progress.isolated)
	}
	return report, isolated
}

// health judges by what has been received. With nothing waiting the node is
// healthy, so the loss of the control plane cannot fail it.
func (a *agent) health() health.Status {
	in := a.inbox
	in.mu.Lock()
	defer in.mu.Unlock()
	node, _ := in.view.Stack(state.Unnamed).Node()
	status := health.Status{Families: map[state.Family]health.Family{}, Eligible: node.Eligible}
	for _, l := range in.lanes {
		since := l.unappliedSince()
		status.Families[l.family] = health.Family{
			LastSync: cmp.Or(l.progress.lastSync, a.started),
			// A kube-proxy that keeps us from writing forwards in our place.
			Healthy: since.IsZero() || time.Since(since) < 2*a.config.SyncPeriod || errors.Is(l.progress.err, ipvs.ErrKubeProxyRunning),
		}
		// With no view there is no Node to go by, but an earlier run's rules still forward.
		status.Eligible = status.Eligible || (in.standing == noView && l.progress.serving)
	}
	return status
}

// serving reports whether every family has rules in the kernel.
func (in *inbox) serving() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return !slices.ContainsFunc(in.lanes, func(l *lane) bool { return !l.progress.serving })
}
