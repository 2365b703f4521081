package show

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// maxHolds keeps the holds from swamping a status.
const maxHolds = 5

var holdReasons = map[pb.Hold_Reason]string{
	pb.Hold_REASON_KUBELET_LOST:      "the kubelet of %s is lost, and its agent is not",
	pb.Hold_REASON_KUBELET_RETURNING: "the kubelet of %s is back, and has yet to report on its pods",
	pb.Hold_REASON_AWAITING_NODE:     "it was the last, and the news of %s may be late",
	pb.Hold_REASON_SLICES_VANISHED:   "the slices of %s have vanished",
}

// Held says why endpoints are held, and for how long.
func Held(hold *pb.Hold) string {
	verb := "would be held"
	if hold.GetEnforced() {
		verb = "held"
	}
	why := fmt.Sprintf(cmp.Or(holdReasons[hold.GetReason()], "of %s"), Text(hold.GetSubject()))
	return fmt.Sprintf("%s for at most %s more, because %s", verb, hold.GetTimeLeft().AsDuration().Round(time.Second), why)
}

func (p *page) guard(guard *pb.GuardStatus) {
	if outage := guard.GetOutage(); outage != nil {
		p.line("%s %d of %d Services lost all their endpoints together %s ago, among them %s", p.paint(bad, "Outage:"),
			outage.GetServices(), outage.GetOutOf(), verdict.Brief(outage.GetAge().AsDuration()), Text(strings.Join(outage.GetExamples(), ", ")))
	}
	holds := guard.GetHolds()[:min(len(guard.GetHolds()), maxHolds)]
	for _, hold := range holds {
		p.line("%s %s %s", p.paint(doubt, "Guard:"), verdict.Count(hold.GetEndpoints(), "endpoint"), Held(hold))
	}
	if rest := int(guard.GetHoldCount()) - len(holds); rest > 0 {
		p.line("%s and %d more; in all %s of %s", p.paint(doubt, "Guard:"), rest, verdict.Count(guard.GetEndpoints(), "endpoint"), verdict.Count(guard.GetServices(), "Service"))
	}
}
