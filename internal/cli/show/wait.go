package show

import (
	"strings"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Wait prints how the wait ended, and how long it took.
func (p Printer) Wait(request *pb.WaitRequest, took time.Duration, result *pb.WaitResponse) error {
	return render(p, result, func(p *page, result *pb.WaitResponse) {
		service, nodes := Text(request.GetService()+request.GetEndpoint()), verdict.Count(result.GetNodes(), "node")
		switch {
		case result.GetHold() != nil:
			p.line("%s is %s after %s: %s", service, p.paint(bad, "not live"), verdict.Brief(took), Held(result.GetHold()))
		case result.GetNodes() == 0 && result.GetDown() > 0:
			p.line("%s is confirmed by %s", service, p.paint(bad, "no node"))
		case result.GetNodes() == 0 && result.GetShadows() > 0:
			p.line("%s is on %s: all agents are shadows, which write nothing", service, p.paint(bad, "no node"))
		case result.GetNodes() == 0:
			p.line("%s is on %s: %s", service, p.paint(bad, "no node"), verdict.EmptyFleet)
		case result.GetDone() && result.GetProxied():
			p.line("%s is %s on %s (%s)", service, p.paint(good, "live"), nodes, verdict.Brief(took))
		case result.GetDone() && request.GetEndpoint() != "":
			p.line("%s is %s from %s (%s)", service, p.paint(good, "gone"), nodes, verdict.Brief(took))
		case len(result.GetUsedBy()) > 0:
			p.line("%s is %s after %s, by %s", service, p.paint(bad, "still used"), verdict.Brief(took), Text(strings.Join(result.GetUsedBy(), ", ")))
		case result.GetDone():
			p.line("%s does not exist or is not proxied, and is %s from %s (%s)", service, p.paint(doubt, "gone"), nodes, verdict.Brief(took))
		default:
			p.line("%s is %s on %d of %s after %s", service, p.paint(bad, "not confirmed"), result.GetStragglerCount(), nodes, verdict.Brief(took))
			p.stragglers(result)
		}
		if down := result.GetDown(); down > 0 {
			p.line("Left out: %s with no live agent", verdict.Count(down, "node"))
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
