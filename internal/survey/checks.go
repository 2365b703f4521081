package survey

import (
	"slices"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Check names one thing that `switchyard check` looks at. It is the subject of its findings.
type Check string

// These need only the API server.
const (
	Version  Check = "version"
	Settings Check = "settings"
	Nodes    Check = "nodes"
	Services Check = "services"
)

// These need an agent.
const (
	Agents        Check = "agents"
	Modes         Check = "modes"
	NFT           Check = "nft"
	Ports         Check = "ports"
	Replicas      Check = "replicas"
	MarkChain     Check = "mark-chain"
	Calico        Check = "calico"
	ForwardPolicy Check = "forward-policy"
	Leftovers     Check = "leftovers"
)

// Checks lists them all.
var Checks = []Check{Version, Settings, Nodes, Services, Agents, Modes, NFT, Ports, Replicas, MarkChain, Calico, ForwardPolicy, Leftovers}

// Text is what a finding says. pb.Finding describes the fields.
type Text struct{ Cause, Detail, Advice string }

func (c Check) Problem(t Text) *pb.Finding { return c.finding(pb.Finding_KIND_PROBLEM, t) }
func (c Check) Warning(t Text) *pb.Finding { return c.finding(pb.Finding_KIND_WARNING, t) }
func (c Check) Note(t Text) *pb.Finding    { return c.finding(pb.Finding_KIND_NOTE, t) }
func (c Check) Unknown(t Text) *pb.Finding { return c.finding(pb.Finding_KIND_UNKNOWN, t) }

// Failure is the finding of a check that could not be made.
func (c Check) Failure(err error) *pb.Finding {
	return c.Unknown(Text{Cause: "this check could not be made", Detail: err.Error()})
}

func (c Check) finding(kind pb.Finding_Kind, t Text) *pb.Finding {
	return &pb.Finding{Kind: kind, Subject: string(c), Cause: t.Cause, Detail: t.Detail, Advice: t.Advice}
}

// Ignore turns the problems of some checks into warnings, and likewise what they could not tell.
func Ignore(s *pb.Survey, checks []Check) {
	for _, f := range s.GetFindings() {
		if f.GetKind() < pb.Finding_KIND_WARNING && slices.Contains(checks, Check(f.GetSubject())) {
			f.Kind = pb.Finding_KIND_WARNING
		}
	}
	slices.SortFunc(s.GetFindings(), graverFirst)
}
