package migrate

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// examine runs check and diff on some nodes. If they fail, those in changed are the ones to roll back.
func (m *Migration) examine(ctx context.Context, nodes, changed []string) error {
	if len(nodes) == 0 {
		return nil
	}
	// A shadow may be between two replicas, or only starting.
	late, err := m.awaitFleet(ctx, nodes, func(node *pb.NodeStatus) bool {
		return node.GetState() == pb.NodeState_NODE_STATE_SHADOW || node.GetProxy() != pb.Proxy_PROXY_UNSPECIFIED
	})
	if err != nil {
		return err
	} else if len(late) > 0 {
		return m.stop("there is no agent to check those nodes; the chart's agent.shadow=true starts one", changed)
	}
	result, err := insist(ctx, func() (*pb.Survey, error) { return m.Fleet.Check(ctx, nodes) })
	if err != nil {
		return err
	} else if !m.passes(result, m.Ignore) {
		return m.stop("`switchyard check` does not pass", changed)
	}
	if result, err = insist(ctx, func() (*pb.Survey, error) { return m.diff(ctx, nodes) }); err != nil {
		return err
	} else if !m.passes(result, nil) {
		return m.stop("`switchyard diff` does not pass", changed)
	}
	m.say("  check and diff pass")
	return nil
}

// diff leaves out the nodes whose agents have removed kube-proxy's rules already.
func (m *Migration) diff(ctx context.Context, nodes []string) (*pb.Survey, error) {
	fleet, err := m.Fleet.Status(ctx)
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(name string) bool { return servesAlone(find(fleet, name)) })
	if err != nil || len(nodes) == 0 {
		return &pb.Survey{}, err
	}
	return m.Fleet.Diff(ctx, nodes)
}

// insist asks again after an incomplete answer, as a node gives while its kube-proxy restarts.
func insist(ctx context.Context, ask func() (*pb.Survey, error)) (*pb.Survey, error) {
	const attempts, gap = 3, 5 * time.Second
	for attempt := 1; ; attempt++ {
		result, err := ask()
		if err != nil || survey.Passed(result) || survey.Failed(result) || attempt == attempts || !pause.For(ctx, gap) {
			return result, cmp.Or(err, ctx.Err())
		}
	}
}

// passes prints the findings that matter and are new, and reports whether the survey lets a node move.
func (m *Migration) passes(result *pb.Survey, ignored []survey.Check) bool {
	survey.Ignore(result, ignored)
	if m.printed == nil {
		m.printed = map[[2]string]bool{}
	}
	news := &pb.Survey{Omitted: result.GetOmitted()}
	for _, f := range result.GetFindings() {
		if key := [2]string{f.GetSubject(), f.GetCause()}; f.GetKind() < pb.Finding_KIND_PASSING && !m.printed[key] {
			m.printed[key], news.Findings = true, append(news.Findings, f)
		}
	}
	_ = m.Printer.Findings(news) // like the progress, it must not end a migration
	return survey.Passed(result)
}
