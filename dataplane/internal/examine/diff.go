package examine

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/kubeproxy"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// firstGap is the pause before the second look, which doubles for each further one.
const firstGap = 500 * time.Millisecond

var (
	errNoRules = errors.New("the node has no rules of kube-proxy's")
	errStale   = errors.New("the agent does not know whether its own view is current")
)

func (e *Examiner) diff(ctx context.Context, maxLag time.Duration) []*pb.Finding {
	lasting, passing, err := watch(ctx, maxLag, func() (found kubeproxy.Differences, err error) {
		err = e.paced(ctx, func() error {
			found, err = e.compare(ctx)
			return err
		})
		return found, err
	})
	if err != nil {
		unknown := &pb.Finding{Kind: pb.Finding_KIND_UNKNOWN, Cause: "kube-proxy's rules cannot be read", Detail: err.Error()}
		if errors.Is(err, errNoRules) || errors.Is(err, errStale) {
			unknown.Cause, unknown.Detail = err.Error(), ""
		}
		return []*pb.Finding{unknown}
	}
	var findings []*pb.Finding
	for kind, differences := range map[pb.Finding_Kind]kubeproxy.Differences{pb.Finding_KIND_DIFFERENCE: lasting, pb.Finding_KIND_PASSING: passing} {
		for d, detail := range differences {
			finding := &pb.Finding{Kind: kind, Subject: string(d.Service), Cause: d.Cause, Detail: detail}
			if d.Deliberate {
				finding.Kind = pb.Finding_KIND_DELIBERATE
			}
			findings = append(findings, finding)
		}
	}
	return findings
}

// watch looks until each real difference of the first look has gone, or has shown in every look
// up to one that began maxLag after the first. Differences that only later looks have are newer
// changes, and do not count: in a busy cluster there are always some.
func watch(ctx context.Context, maxLag time.Duration, look func() (kubeproxy.Differences, error)) (lasting, passing kubeproxy.Differences, _ error) {
	lasting, err := look()
	if err != nil {
		return nil, nil, err
	}
	passing = kubeproxy.Differences{}
	deadline := time.Now().Add(maxLag)
	for gap, last := firstGap, false; !last && hasReal(lasting); gap *= 2 {
		if !pause.For(ctx, min(gap, time.Until(deadline))) {
			return nil, nil, ctx.Err()
		}
		last = !time.Now().Before(deadline)
		now, err := look()
		if err != nil {
			return nil, nil, err
		}
		maps.DeleteFunc(lasting, func(d kubeproxy.Difference, detail string) bool {
			_, lasts := now[d]
			if !lasts && !d.Deliberate {
				passing[d] = detail
			}
			return !lasts
		})
	}
	return lasting, passing, nil
}

func hasReal(differences kubeproxy.Differences) bool {
	for d := range differences {
		if !d.Deliberate {
			return true
		}
	}
	return false
}

// compare takes the view first, which gives kube-proxy the length of a listing to catch up.
func (e *Examiner) compare(ctx context.Context) (kubeproxy.Differences, error) {
	snapshot, _ := e.Desired.Snapshot()
	if snapshot.Origin != desired.Replica || e.Stream.Stale() {
		return nil, errStale
	}
	differences, hasRules := kubeproxy.Differences{}, false
	for _, family := range modes.HostFamilies() {
		node, nodeErr := e.node(family, snapshot)
		theirs, err := kubeproxy.Read(ctx, family)
		if err := errors.Join(nodeErr, err); err != nil {
			return nil, err
		}
		hasRules = hasRules || theirs != nil
		if err := differences.Compare(theirs, kubeproxy.Agent{
			Family: family, Mode: kubeproxy.Mode(e.Mode.Name), View: snapshot.View, Node: node,
			MasqueradeAll: e.MasqueradeAll, IgnoreExternalIPs: e.IgnoreExternalIPs,
			LocalhostNodePorts: e.LocalhostNodePorts && e.Mode.PrepareLoopback != nil,
			NodePortsByDefault: len(e.Node.NodePortCIDRs) == 0 && !e.Node.NodePortsOnPrimary, NodePortsOnPrimary: e.Node.NodePortsOnPrimary,
		}); err != nil {
			return nil, err
		}
	}
	if !hasRules {
		return nil, errNoRules
	}
	return differences, nil
}
