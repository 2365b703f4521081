package show

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

var (
	sources = map[pb.Path_Source]string{
		pb.Path_SOURCE_POD: "from a pod", pb.Path_SOURCE_NODE: "from the node", pb.Path_SOURCE_ELSEWHERE: "from elsewhere",
	}
	leftOut = map[pb.EndpointExplanation_Verdict]string{
		pb.EndpointExplanation_VERDICT_LOST_CONFLICT: "the Service lost this address",
		pb.EndpointExplanation_VERDICT_NOT_READY:     "not ready",
		pb.EndpointExplanation_VERDICT_TERMINATING:   "terminating",
		pb.EndpointExplanation_VERDICT_LOCAL_POLICY:  "the policy is Local, and it is not on this node",
		pb.EndpointExplanation_VERDICT_OTHER_ZONE:    "hints give it to another zone",
		pb.EndpointExplanation_VERDICT_OTHER_NODE:    "hints give it to another node",
		pb.EndpointExplanation_VERDICT_SLICE_DELETED: "its slice has been deleted",
	}
)

// kernelAgrees reports whether the node was read back, and has the Service as it should be.
func kernelAgrees(e *pb.Explanation) bool {
	return e.GetIsolated() == "" && e.GetKernel().GetError() == "" && len(e.GetKernel().GetDifferences()) == 0 && e.GetLastConfirmed() == nil
}

// ShowsTrouble reports whether an explanation, or its probe, has found something wrong.
func ShowsTrouble(e *pb.Explanation, ofEndpoint bool) bool {
	if probe := e.GetProbe(); probe != nil && (len(probe.GetNodes()) == 0 || slices.ContainsFunc(probe.GetNodes(), probeFailed)) {
		return true
	}
	if e.GetKernel() != nil {
		return !kernelAgrees(e)
	}
	return slices.ContainsFunc(e.GetDiffering(), (*pb.NodeGroup).GetTrouble) || (!ofEndpoint && !usesAny(e))
}

func isUsed(e *pb.EndpointExplanation) bool {
	return e.GetVerdict() == pb.EndpointExplanation_VERDICT_USED || e.GetVerdict() == pb.EndpointExplanation_VERDICT_USED_WHILE_TERMINATING
}

func usesAny(e *pb.Explanation) bool {
	return slices.ContainsFunc(e.GetFrontends(), func(f *pb.FrontendExplanation) bool {
		return slices.ContainsFunc(f.GetEndpoints(), isUsed) || f.GetEndpointsOmitted() > 0
	})
}

// Explain prints what a node, or the fleet if that is empty, does with some Services.
func (p Printer) Explain(node string, answer *pb.ExplainResponse) error {
	return render(p, answer, func(p *page, answer *pb.ExplainResponse) {
		if answer.GetStale() {
			p.line("%s this replica has lost the API server, so its answer may be out of date.\n", p.paint(doubt, "Warning:"))
		}
		switch proxy := answer.GetProxy(); proxy {
		case pb.Proxy_PROXY_KUBE_PROXY, pb.Proxy_PROXY_STANDBY, pb.Proxy_PROXY_NONE:
			p.line("Served by: %s. Below is what Switchyard would do.\n", p.paint(doubt, proxies[proxy]))
		case pb.Proxy_PROXY_BOTH, pb.Proxy_PROXY_DRAINING:
			p.line("Served by: %s.\n", proxies[proxy])
		}
		for i, e := range answer.GetServices() {
			if i > 0 {
				p.line("")
			}
			p.explanation(Text(node), e, answer.GetOfEndpoint())
		}
		if n := answer.GetServicesOmitted(); n > 0 {
			p.line("\nand %s more", verdict.Count(n, "Service"))
		}
	})
}

func (p *page) explanation(node string, e *pb.Explanation, ofEndpoint bool) {
	if mode := e.GetKernel().GetMode(); mode != "" {
		node += " (" + mode + ")"
	}
	p.line("%s on %s", p.paint(heading, "Service "+e.GetService()), cmp.Or(node, verdict.Count(e.GetNodes(), "node")))
	if last := e.GetLastConfirmed(); last != nil {
		p.lastConfirmed(last)
	}
	for _, problem := range e.GetProblems() {
		p.line("%s %s", p.paint(doubt, "Warning:"), problem)
	}
	if ranges := e.GetSourceRanges(); len(ranges) > 0 {
		p.line("Its load-balancer IPs admit: %s", strings.Join(ranges, ", "))
	}
	for rest := e.GetFrontends(); len(rest) > 0; {
		n := 1
		for n < len(rest) && sameExplanation(rest[0], rest[n]) {
			n++
		}
		p.frontends(rest[:n])
		rest = rest[n:]
	}
	if n := e.GetFrontendsOmitted(); n > 0 {
		p.line("\nand %s more; name one as ADDRESS:PORT", verdict.Count(n, "frontend"))
	}
	if len(e.GetFrontends()) == 0 && ofEndpoint {
		p.line("  It is %s: its slice has none of the Service's ports", p.paint(doubt, "left out"))
	}
	if p.line(""); node == "" {
		p.fleet(e, ofEndpoint)
	} else {
		p.kernel(e)
	}
	if probe := e.GetProbe(); probe != nil {
		p.probe(probe)
	}
}

func (p *page) fleet(e *pb.Explanation, ofEndpoint bool) {
	if !ofEndpoint && !usesAny(e) {
		p.line("It has %s.", p.paint(bad, "no endpoint in use"))
	}
	for _, g := range e.GetDiffering() {
		difference := g.GetDifference()
		if g.GetTrouble() {
			difference = p.paint(bad, difference)
		}
		p.line("%s %s: %s", verdict.Count(g.GetNodeCount(), "node"), difference, some(g.GetNodes(), g.GetNodeCount()))
	}
	if len(e.GetDiffering()) == 0 {
		p.line("No node differs, by its last report. --node has one read its kernel back.")
	}
}

// some lists the names that are given of a number of things.
func some(names []string, count uint32) string {
	if rest := int(count) - len(names); rest > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names, ", "), rest)
	}
	return strings.Join(names, ", ")
}

func (p *page) lastConfirmed(last *pb.LastConfirmed) {
	unknown := "What this node does now is " + p.paint(bad, "not known")
	switch {
	case last.GetTime() == nil:
		p.line("%s, and no confirmation from it is on record.", unknown)
	case !last.GetKnown():
		p.line("%s. It has confirmed nothing since %s, and the history cannot say how the Service stood then.", unknown, moment(last.GetTime().AsTime()))
	default:
		p.line("%s. It has confirmed nothing since %s, and has missed %s to this Service.", unknown, moment(last.GetTime().AsTime()), verdict.Count(last.GetChanges(), "change"))
		rows := [][]string{p.header("ENDPOINT", "NODE", "LAST CONFIRMED", "NOW")}
		for _, e := range last.GetEndpoints() {
			now := conditions[e.GetAfter()]
			if e.GetBefore() != e.GetAfter() {
				now = p.paint(doubt, now)
			}
			rows = append(rows, []string{e.GetAddress(), cmp.Or(e.GetNode(), "-"), conditions[e.GetBefore()], now})
		}
		p.table("  ", rows)
		if n := last.GetEndpointsOmitted(); n > 0 {
			p.line("  and %d more", n)
		}
		for _, f := range last.GetFields() {
			p.line("  missed: %s", field(f))
		}
	}
	p.line("Below is what it should do.")
}

// sameExplanation reports whether two frontends differ only in what is dialled.
func sameExplanation(a, b *pb.FrontendExplanation) bool {
	b = proto.CloneOf(b)
	b.Kind, b.Address = a.GetKind(), a.GetAddress()
	return proto.Equal(a, b)
}

func (p *page) frontends(alike []*pb.FrontendExplanation) {
	p.line("")
	for _, f := range alike {
		note := f.GetFamily()
		if f.GetPortName() != "" {
			note += ", port " + f.GetPortName()
		}
		p.line("%s %s", p.paint(heading, f.GetKind()+" "+socket(f.GetAddress(), f.GetProtocol())), p.paint(faint, "("+note+")"))
	}
	f := alike[0]
	if f.GetWithheld() != "" {
		p.line("  %s %s", p.paint(bad, "not forwarded:"), f.GetWithheld())
	}
	var rows [][]string
	for _, path := range f.GetPaths() {
		rows = append(rows, []string{cmp.Or(sources[path.GetSource()], "from others"), p.path(path)})
	}
	p.table("  ", rows)
	p.endpoints(f)
}

func (p *page) path(path *pb.Path) string {
	source := ", source kept"
	if path.GetSourceRewritten() {
		source = ", source rewritten"
	}
	switch path.GetOutcome() {
	case pb.Path_OUTCOME_CLUSTER_ENDPOINTS:
		if path.GetSource() == pb.Path_SOURCE_ELSEWHERE && !path.GetSourceRewritten() {
			source += ": " + p.paint(doubt, "replies from other nodes bypass this one, which breaks the connection")
		}
		return "to the cluster's endpoints" + source
	case pb.Path_OUTCOME_LOCAL_ENDPOINTS:
		return "to this node's endpoints" + source
	case pb.Path_OUTCOME_DROPPED:
		return p.paint(bad, "dropped") + ": the policy is Local, and this node has no endpoint"
	case pb.Path_OUTCOME_UNTOUCHED:
		return p.paint(doubt, "left alone") + ": it is routed to whoever has that address"
	case pb.Path_OUTCOME_REJECTED:
		return p.paint(bad, "rejected") + ": there is no endpoint to send it to"
	}
	return fmt.Sprint("outcome ", path.GetOutcome())
}

func (p *page) endpoints(f *pb.FrontendExplanation) {
	if len(f.GetEndpoints()) == 0 && f.GetEndpointsOmitted() == 0 && f.GetWithheld() == "" {
		p.line("  no slice has an endpoint for this port's name, protocol and family")
	}
	var rows [][]string
	// Verdicts are numbered with the endpoints in use first.
	for _, e := range slices.SortedStableFunc(slices.Values(f.GetEndpoints()), func(a, b *pb.EndpointExplanation) int {
		return cmp.Compare(a.GetVerdict(), b.GetVerdict())
	}) {
		row, why := []string{p.paint(good, "used"), e.GetAddress(), cmp.Or(e.GetNode(), "-"), ""}, []string{e.GetScope()}
		if e.GetUnconfirmed() {
			row[0] = p.paint(doubt, "wanted")
		}
		switch {
		case e.GetVerdict() == pb.EndpointExplanation_VERDICT_USED_WHILE_TERMINATING:
			why = append(why, "terminating, but none is ready")
		case !isUsed(e):
			row[0], why = p.paint(doubt, "left out"), append(why, cmp.Or(leftOut[e.GetVerdict()], e.GetVerdict().String()))
		}
		if only := e.GetOnlyFrom(); len(only) > 0 {
			var from []string
			for _, source := range only {
				from = append(from, cmp.Or(sources[source], "from others"))
			}
			row[0], why[0] = p.paint(good, "used"), "only "+strings.Join(from, " and ")
		}
		row[3] = strings.Join(slices.DeleteFunc(why, func(text string) bool { return text == "" }), "; ")
		if hold := e.GetHold(); hold != nil {
			row[3] = strings.TrimPrefix(row[3]+"; "+p.paint(doubt, Held(hold)), "; ")
		}
		rows = append(rows, row)
	}
	p.table("    ", rows)
	if n := f.GetEndpointsOmitted(); n > 0 {
		p.line("    and %d more", n)
	}
}

func (p *page) kernel(e *pb.Explanation) {
	if kernelAgrees(e) {
		p.line("The kernel, read back just now, %s.", p.paint(good, "agrees"))
	}
	if cause := e.GetIsolated(); cause != "" {
		p.line("The node %s this Service: %s", p.paint(bad, "cannot program"), cause)
	}
	if differences := e.GetKernel().GetDifferences(); len(differences) > 0 {
		p.line("The kernel, read back just now, %s:\n  %s", p.paint(bad, "differs"), strings.Join(differences, "\n  "))
	}
	if cause := e.GetKernel().GetError(); cause != "" {
		p.line("The kernel %s: %s", p.paint(bad, "could not be checked"), cause)
	}
}
