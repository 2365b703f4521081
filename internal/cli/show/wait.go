package show

import (
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Wait prints how the wait for a Service ended, and how long it took.
func (p Printer) Wait(service string, took time.Duration, result *pb.WaitResponse) error {
	return render(p, result, func(p *page, result *pb.WaitResponse) {
		service, nodes := Text(service), count(result.GetNodes(), "node")
		switch {
		case result.GetNodes() == 0 && result.GetShadows() > 0:
			p.line("%s is on %s: all agents are shadows, which write nothing", service, p.paint(bad, "no node"))
		case result.GetNodes() == 0:
			p.line("%s is on %s: %s", service, p.paint(bad, "no node"), EmptyFleet)
		case result.GetDone() && result.GetProxied():
			p.line("%s is %s on %s (%s)", service, p.paint(good, "live"), nodes, brief(took))
		case result.GetDone():
			p.line("%s does not exist or is not proxied, and is %s from %s (%s)", service, p.paint(doubt, "gone"), nodes, brief(took))
		default:
			p.line("%s is %s on %d of %s after %s", service, p.paint(bad, "not confirmed"), result.GetStragglerCount(), nodes, brief(took))
			p.stragglers(result)
		}
	})
}

func (p *page) stragglers(result *pb.WaitResponse) {
	if result.GetStragglerCount() == 0 {
		p.line("A replica had yet to name its agents. Allow a longer --timeout.")
		return
	}
	rows := [][]string{p.header("NODE", "WHY")}
	for _, straggler := range result.GetStragglers() {
		rows = append(rows, []string{straggler.GetNode(), straggler.GetReason()})
	}
	p.line("")
	p.table("", rows)
	if rest := int(result.GetStragglerCount()) - len(result.GetStragglers()); rest > 0 {
		p.line("and %d more", rest)
	}
}
