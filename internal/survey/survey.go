// Package survey gathers what `check` and `diff` find on many nodes into one short
// list. Agents, replicas and the command share it. It asks nothing of anyone.
package survey

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// The time for which a difference must last to be a real one.
const (
	DefaultMaxLag = 30 * time.Second
	LongestMaxLag = 10 * time.Minute
)

// DefaultSample is how many nodes a diff of the fleet asks.
const DefaultSample = 20

const (
	// maxListed bounds the findings of an Examination, and those of each kind in a Survey.
	maxListed = 100
	// maxKept bounds the findings of each kind that a Tally remembers.
	maxKept  = 5000
	maxNamed = 10
)

// Timeout returns how long an agent gets for a check or a diff, or false for any other question.
func Timeout(question *pb.Question) (_ time.Duration, examines bool) {
	// Listing a large table takes a minute or more, and the last listing begins after the lag.
	const listings = 5 * time.Minute
	lag := question.GetDiffMaxLag()
	return min(lag.AsDuration(), LongestMaxLag) + listings, lag != nil || question.GetCheckHost()
}

// Examination makes one node's findings fit into an answer. It changes them.
func Examination(findings ...*pb.Finding) *pb.Examination {
	slices.SortFunc(findings, graverFirst)
	listed := findings[:min(len(findings), maxListed)]
	for _, f := range listed {
		for _, text := range []*string{&f.Subject, &f.Cause, &f.Detail, &f.Advice} {
			*text = state.ReportText(*text)
		}
	}
	return &pb.Examination{Findings: listed, Omitted: uint32(len(findings) - len(listed))}
}

func graverFirst(a, b *pb.Finding) int {
	return cmp.Or(cmp.Compare(a.GetKind(), b.GetKind()), cmp.Compare(b.GetNodeCount(), a.GetNodeCount()),
		cmp.Compare(a.GetSubject(), b.GetSubject()), cmp.Compare(a.GetCause(), b.GetCause()))
}

// Tally merges findings that have the same kind, subject and cause. The zero Tally is empty.
type Tally struct {
	findings map[key]*pb.Finding
	kept     map[pb.Finding_Kind]int
	omitted  uint32
}

type key struct {
	kind           pb.Finding_Kind
	subject, cause string
}

// Add takes in findings of one node, or of the cluster if node is empty.
func (t *Tally) Add(node string, findings ...*pb.Finding) {
	for _, f := range findings {
		merged := t.find(f)
		if merged == nil || node == "" {
			continue
		}
		place, repeated := slices.BinarySearch(merged.Nodes, node)
		if repeated {
			continue
		}
		if place == 0 {
			merged.Detail = f.GetDetail()
		}
		merged.NodeCount++
		merged.Nodes = slices.Insert(merged.Nodes, place, node)[:min(len(merged.Nodes)+1, maxNamed)]
	}
}

// AddExamination takes in an agent's answer.
func (t *Tally) AddExamination(node string, e *pb.Examination) {
	t.Add(node, e.GetFindings()...)
	t.omitted += e.GetOmitted()
}

// AddSurvey takes in findings that are merged already, and that none of the others repeats.
func (t *Tally) AddSurvey(s *pb.Survey) {
	for _, f := range s.GetFindings() {
		if merged := t.find(f); merged != nil {
			merged.Nodes, merged.NodeCount = f.GetNodes(), f.GetNodeCount()
		}
	}
	t.omitted += s.GetOmitted()
}

// find returns the entry for a finding, or nil if there is no room for another of its kind.
func (t *Tally) find(f *pb.Finding) *pb.Finding {
	if t.findings == nil {
		t.findings, t.kept = map[key]*pb.Finding{}, map[pb.Finding_Kind]int{}
	}
	k := key{f.GetKind(), f.GetSubject(), f.GetCause()}
	switch {
	case t.findings[k] != nil:
	case t.kept[k.kind] == maxKept:
		t.omitted++
	default:
		entry := proto.CloneOf(f)
		entry.Nodes, entry.NodeCount = nil, 0
		t.findings[k] = entry
		t.kept[k.kind]++
	}
	return t.findings[k]
}

// Survey returns the findings so far. The caller fills in the numbers of nodes.
func (t *Tally) Survey() *pb.Survey {
	s, listed := &pb.Survey{Omitted: t.omitted}, map[pb.Finding_Kind]int{}
	for _, f := range slices.SortedFunc(maps.Values(t.findings), graverFirst) {
		if listed[f.GetKind()]++; listed[f.GetKind()] > maxListed {
			s.Omitted++
		} else {
			s.Findings = append(s.Findings, f)
		}
	}
	return s
}

// Has reports whether a survey has a finding of one of these kinds.
func Has(s *pb.Survey, kinds ...pb.Finding_Kind) bool {
	return slices.ContainsFunc(s.GetFindings(), func(f *pb.Finding) bool { return slices.Contains(kinds, f.GetKind()) })
}

// Failed reports whether a survey has found something that rules a switch out.
func Failed(s *pb.Survey) bool { return Has(s, pb.Finding_KIND_PROBLEM, pb.Finding_KIND_DIFFERENCE) }

// Passed reports whether a survey has found no such thing, and has had every answer.
func Passed(s *pb.Survey) bool { return !Failed(s) && !Has(s, pb.Finding_KIND_UNKNOWN) }
