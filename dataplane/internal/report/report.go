// Package report makes what the agent tells a replica: reports of its state, and
// answers to questions. It only reads the other parts of the agent.
package report

import (
	"errors"
	"maps"
	"slices"
	"syscall"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/drain"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/examine"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/health"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/httpserver"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/probe"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/reconcile"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Reporter is a stream.Reporter.
type Reporter struct {
	Mode          string
	MasqueradeAll bool
	Desired       *desired.State
	Health        health.Checker
	KubeProxy     *takeover.Monitor
	Reconcilers   []*reconcile.Reconciler
	HealthPorts   []*health.Ports
	Servers       []*httpserver.Server
	Examiner      *examine.Examiner
	Prober        *probe.Prober
	Drainer       *ipvs.Drainer
	Hook          *drain.Hook // nil if there is none
}

// Report gives the progress of all families as one, and the news since the last call.
func (r *Reporter) Report() *pb.Report {
	status := r.Desired.Status()
	report := &pb.Report{
		ReceivedRevision: status.ReceivedRevision, AppliedRevision: status.AppliedRevision,
		AppliedDigests: status.AppliedDigests.Proto(), Healthy: r.Health.Healthy(), Proxy: r.proxy(status),
	}
	news := r.Desired.TakeNews()
	report.Repairs = news.Repairs
	for _, write := range news.Writes {
		report.Writes = append(report.Writes, &pb.Write{Revision: write.Revision, AgeMicros: uint64(time.Since(write.At).Microseconds())})
	}
	var lastSync time.Time
	for _, p := range status.Families {
		if p.LastSync.After(lastSync) {
			lastSync = p.LastSync
			report.LastSyncAge, report.LastSyncDuration = durationpb.New(time.Since(lastSync)), durationpb.New(p.LastSyncDuration)
		}
		if !p.PendingSince.IsZero() {
			report.UnappliedAge = durationpb.New(max(time.Since(p.PendingSince), report.UnappliedAge.AsDuration()))
		}
		if p.Err != nil && report.Error == "" {
			report.Error = state.ReportText(p.Family.String() + ": " + p.Err.Error())
		}
	}
	addFaults(report, pb.ServiceFault_KIND_ISOLATED, isolated(status))
	addFaults(report, pb.ServiceFault_KIND_HEALTH_PORT, r.unboundPorts())
	for _, server := range r.Servers {
		if fault := server.Fault(); fault != nil {
			report.ListenerFaults = append(report.ListenerFaults, fault)
		}
	}
	if fault := r.Hook.Fault(); fault != nil {
		report.ListenerFaults = append(report.ListenerFaults, fault)
	}
	return report
}

// proxy says whose rules take new connections.
func (r *Reporter) proxy(status desired.Status) pb.Proxy {
	serving := !slices.ContainsFunc(status.Families, func(p desired.Progress) bool { return !p.Serving })
	standingBy := slices.ContainsFunc(status.Families, func(p desired.Progress) bool { return p.StandingBy })
	switch running := r.KubeProxy.Running(); {
	case standingBy && running:
		return pb.Proxy_PROXY_STANDBY
	case !serving && !r.KubeProxy.Absent():
		return pb.Proxy_PROXY_KUBE_PROXY
	case !serving:
		return pb.Proxy_PROXY_NONE
	case r.Drainer.Draining() && !running:
		return pb.Proxy_PROXY_DRAINING
	case !r.KubeProxy.Absent():
		return pb.Proxy_PROXY_BOTH
	}
	return pb.Proxy_PROXY_SWITCHYARD
}

// isolated returns the Services that are isolated in any family.
func isolated(status desired.Status) map[state.Name]error {
	causes := map[state.Name]error{}
	for _, p := range status.Families {
		maps.Copy(causes, p.Isolated)
	}
	return causes
}

// unboundPorts returns the faults of health-check node ports. A port that kube-proxy may hold is no fault.
func (r *Reporter) unboundPorts() map[state.Name]error {
	causes := map[state.Name]error{}
	for _, ports := range r.HealthPorts {
		maps.Copy(causes, ports.Faults())
	}
	if r.KubeProxy.Status().MayHoldPorts {
		maps.DeleteFunc(causes, func(_ state.Name, err error) bool { return errors.Is(err, syscall.EADDRINUSE) })
	}
	return causes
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
