package show

import (
	"fmt"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

var stepKinds = map[pb.ProbeStep_Kind]string{
	pb.ProbeStep_KIND_FRONTEND: "frontend", pb.ProbeStep_KIND_NO_ENDPOINT: "frontend",
	pb.ProbeStep_KIND_ENDPOINT: "endpoint", pb.ProbeStep_KIND_FORWARDING: "forwarding",
}

func stepFailed(step *pb.ProbeStep) bool { return step.GetFailure() != "" }

func probeFailed(probe *pb.NodeProbe) bool {
	return probe.GetError() != "" || slices.ContainsFunc(probe.GetSteps(), stepFailed)
}

func (p *page) probe(response *pb.ProbeResponse) {
	if len(response.GetNodes()) == 0 {
		p.line("\n%s no node has a live agent", p.paint(bad, "No probe:"))
		return
	}
	for _, probe := range response.GetNodes() {
		if probe.GetError() != "" {
			p.line("\n%s %s", p.paint(bad, "No probe from "+probe.GetNode()+":"), probe.GetError())
			continue
		}
		tone := good
		if probeFailed(probe) {
			tone = bad
		}
		p.line("\n%s %s", p.paint(heading, "Probe from "+probe.GetNode()+":"), p.paint(tone, diagnosis(probe)))
		var rows [][]string
		for _, step := range probe.GetSteps() {
			row := []string{p.paint(good, "ok"), stepKinds[step.GetKind()], step.GetTarget(), verdict.Brief(step.GetTook().AsDuration())}
			if stepFailed(step) {
				row[0], row[3] = p.paint(bad, "failed"), step.GetFailure()
			}
			rows = append(rows, row)
		}
		p.table("  ", rows)
		if n := probe.GetFrontendsOmitted(); n > 0 {
			p.line("  %s not tried; name one as IP:PORT", verdict.Count(n, "more frontend"))
		}
	}
	p.line("\nA probe tests the path from the node itself. A pod's also passes its network plugin, its policies and the FORWARD chain.")
}

// diagnosis names the step that fails.
func diagnosis(probe *pb.NodeProbe) string {
	tried, failed := map[pb.ProbeStep_Kind]int{}, map[pb.ProbeStep_Kind][]*pb.ProbeStep{}
	for _, step := range probe.GetSteps() {
		if tried[step.GetKind()]++; stepFailed(step) {
			failed[step.GetKind()] = append(failed[step.GetKind()], step)
		}
	}
	switch endpoints := failed[pb.ProbeStep_KIND_ENDPOINT]; {
	case len(failed[pb.ProbeStep_KIND_NO_ENDPOINT]) > 0:
		return "there is no endpoint to send to"
	case len(failed[pb.ProbeStep_KIND_FORWARDING]) > 0:
		return "the node's firewall drops what it forwards"
	case len(endpoints) > 0 && !slices.ContainsFunc(endpoints, func(s *pb.ProbeStep) bool { return s.GetFailure() != "connection refused" }):
		return "endpoints refuse the connection; look at the pods and the target port"
	case len(endpoints) > 0:
		return "endpoints cannot be reached even without the Service; look at the network, and at the firewalls of their nodes"
	case len(failed[pb.ProbeStep_KIND_FRONTEND]) > 0 && tried[pb.ProbeStep_KIND_ENDPOINT] < int(probe.GetEndpoints()):
		return "the frontend fails; the cause is this node's rules, or an endpoint that was not tried"
	case len(failed[pb.ProbeStep_KIND_FRONTEND]) > 0:
		return "the endpoints answer, and the frontend does not; look at this node's rules"
	}
	return fmt.Sprintf("every step works, with %d of %s tried", tried[pb.ProbeStep_KIND_ENDPOINT], verdict.Count(probe.GetEndpoints(), "endpoint"))
}
