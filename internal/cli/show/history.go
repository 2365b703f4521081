package show

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

var (
	conditions = map[pb.EndpointCondition]string{
		pb.EndpointCondition_ENDPOINT_CONDITION_ABSENT: "absent", pb.EndpointCondition_ENDPOINT_CONDITION_READY: "ready",
		pb.EndpointCondition_ENDPOINT_CONDITION_UNREADY: "not ready", pb.EndpointCondition_ENDPOINT_CONDITION_TERMINATING: "terminating",
		pb.EndpointCondition_ENDPOINT_CONDITION_STOPPING: "terminating, not serving",
	}
	changeKinds = map[pb.ServiceChange_Kind]string{pb.ServiceChange_KIND_CREATED: "was created", pb.ServiceChange_KIND_DELETED: "was deleted"}
	nodeEvents  = map[pb.NodeEvent_Kind]string{
		pb.NodeEvent_KIND_AGENT_STARTED: "started its agent,", pb.NodeEvent_KIND_REPAIRED: "repaired its rules in", pb.NodeEvent_KIND_ZONE_CHANGED: "moved to zone",
	}
)

// moment writes a time with the day only if that is not today.
func moment(t time.Time) string {
	layout := time.DateTime
	if t = t.Local(); t.Format(time.DateOnly) == time.Now().Format(time.DateOnly) {
		layout = time.TimeOnly
	}
	return fmt.Sprintf("%s (%s ago)", t.Format(layout), verdict.Brief(time.Since(t)))
}

// HistoryHeading says what an answer covers, and what it lacks.
func HistoryHeading(history *pb.HistoryResponse) string {
	history = scrubbed(history)
	lines := []string{"The history reaches back to " + moment(history.GetReachesBackTo().AsTime()) + "."}
	if busy := history.GetBusy(); len(busy) > 0 {
		lines = append(lines, "It reaches less far for "+strings.Join(busy, ", ")+".")
	}
	if history.GetTruncated() {
		lines = append(lines, fmt.Sprintf("These are the newest %d entries; name a Service or a node, or raise --limit.", len(history.GetEntries())))
	}
	if unasked := history.GetUnaskedReplicas(); len(unasked) > 0 {
		lines = append(lines, "The nodes of these replicas are not counted, since they cannot be asked: "+strings.Join(unasked, ", ")+".")
	}
	return strings.Join(lines, "\n") + "\n"
}

// History prints the entries.
func (p Printer) History(history *pb.HistoryResponse) error {
	return render(p, history, func(p *page, history *pb.HistoryResponse) {
		for _, e := range history.GetEntries() {
			p.entry(e)
		}
	})
}

// HistoryEntry prints one by itself.
func (p Printer) HistoryEntry(e *pb.HistoryEntry) error { return render(p, e, (*page).entry) }

func (p *page) entry(e *pb.HistoryEntry) {
	at := p.paint(faint, e.GetTime().AsTime().Local().Format("Jan _2 15:04:05.000"))
	switch kind := e.GetKind().(type) {
	case *pb.HistoryEntry_Change:
		p.change(at, kind.Change)
	case *pb.HistoryEntry_StateChange:
		c := kind.StateChange
		p.line("%s  %s: %s -> %s", at, p.paint(heading, some(c.GetNodes(), c.GetNodeCount())), c.GetBefore(), strings.TrimSuffix(c.GetAfter()+": "+c.GetCause(), ": "))
	case *pb.HistoryEntry_NodeEvent:
		p.line("%s  %s %s %s", at, p.paint(heading, kind.NodeEvent.GetNode()), nodeEvents[kind.NodeEvent.GetKind()], cmp.Or(kind.NodeEvent.GetDetail(), "none"))
	case *pb.HistoryEntry_HoldBegan:
		p.line("%s  %s %s %s", at, p.paint(doubt, "Guard:"), verdict.Count(kind.HoldBegan.GetEndpoints(), "endpoint"), Held(kind.HoldBegan))
	case *pb.HistoryEntry_HoldEnded:
		p.line("%s  %s the hold for %s has ended", at, p.paint(doubt, "Guard:"), kind.HoldEnded.GetSubject())
	case *pb.HistoryEntry_Outage:
		p.line("%s  %s %d of %d Services have lost all their endpoints", at, p.paint(bad, "Outage:"), kind.Outage.GetServices(), kind.Outage.GetOutOf())
	default:
		p.line("%s  an entry that only a newer command can show", at)
	}
}

func (p *page) change(at string, c *pb.ServiceChange) {
	p.line("%s  %s %s; %s", at, p.paint(heading, c.GetService()), cmp.Or(changeKinds[c.GetKind()], "changed"), p.arrival(c.GetArrival()))
	for _, f := range c.GetFields() {
		p.line("    %s", field(f))
	}
	var rows [][]string
	for _, e := range c.GetEndpoints() {
		what := conditions[e.GetBefore()] + " -> " + conditions[e.GetAfter()]
		if e.GetBefore() == e.GetAfter() {
			what = conditions[e.GetAfter()] + ", with another node, pod or hint"
		}
		rows = append(rows, []string{e.GetAddress(), cmp.Or(e.GetPod(), "-"), cmp.Or(e.GetNode(), "-"), what})
	}
	p.table("    ", rows)
	if rest := int(c.GetEndpointCount()) - len(rows); rest > 0 {
		p.line("    and %d more", rest)
	}
	if c.GetWithoutEndpoints() {
		p.line("    %s", p.paint(bad, "no endpoint can take a connection"))
	}
}

func field(f *pb.FieldChange) string {
	if f.GetBefore() == "" {
		return strings.TrimSuffix(f.GetName()+": "+f.GetAfter(), ": ")
	}
	return fmt.Sprintf("%s: %s -> %s", f.GetName(), f.GetBefore(), cmp.Or(f.GetAfter(), "not set"))
}

func (p *page) arrival(a *pb.Arrival) string {
	if a == nil {
		return "no node had to follow"
	}
	const partial = "a replica has no record of it"
	if a.GetNodes() == 0 {
		return p.paint(doubt, partial)
	}
	var parts, pending, slowest []string
	for _, n := range a.GetSlowest() {
		if n.GetTook() == nil {
			pending = append(pending, n.GetNode())
		} else {
			slowest = append(slowest, n.GetNode()+" "+verdict.Brief(n.GetTook().AsDuration()))
		}
	}
	if a.GetHalf() != nil && a.GetNodes() > 1 {
		parts = append(parts, "half in "+verdict.Brief(a.GetHalf().AsDuration()))
	}
	if a.GetPending() > 0 {
		parts = append(parts, p.paint(doubt, "not confirmed by "+some(pending, a.GetPending())))
	} else {
		parts = append(parts, fmt.Sprintf("all in %s (slowest: %s)", verdict.Brief(a.GetAll().AsDuration()), strings.Join(slowest, ", ")))
	}
	if a.GetPartial() {
		return verdict.Count(a.GetNodes(), "node") + " on record: " + strings.Join(parts, ", ") + "; " + p.paint(doubt, partial)
	}
	return verdict.Count(a.GetNodes(), "node") + ": " + strings.Join(parts, ", ")
}
