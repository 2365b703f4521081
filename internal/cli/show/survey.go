package show

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/switchyard-proxy/switchyard/internal/survey"
	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// namedNodes is how many nodes a finding's line names.
const namedNodes = 3

var kinds = map[pb.Finding_Kind]struct {
	word string
	tone tone
}{
	pb.Finding_KIND_PROBLEM: {"problem", bad}, pb.Finding_KIND_DIFFERENCE: {"differs", bad}, pb.Finding_KIND_UNKNOWN: {"cannot tell", doubt},
	pb.Finding_KIND_WARNING: {"warning", doubt}, pb.Finding_KIND_DELIBERATE: {"deliberate", doubt},
	pb.Finding_KIND_PASSING: {"on its way", faint}, pb.Finding_KIND_NOTE: {"note", faint},
}

// Check prints what would go wrong after a switch.
func (p Printer) Check(s *pb.Survey) error {
	return render(p, s, func(p *page, s *pb.Survey) {
		p.survey(s, "Not ready to switch:", "No problem found:", verdict.Count(s.GetNodes(), "host")+" checked")
	})
}

// Diff prints how kube-proxy and Switchyard differ.
func (p Printer) Diff(s *pb.Survey) error {
	return render(p, s, func(p *page, s *pb.Survey) {
		scope := verdict.Count(s.GetNodes(), "node") + " asked"
		if s.GetCandidates() > s.GetNodes() {
			scope = fmt.Sprintf("%d of %d nodes asked; --sample sets how many", s.GetNodes(), s.GetCandidates())
		}
		p.survey(s, "The proxies differ:", "No real difference:", scope)
	})
}

func (p *page) survey(s *pb.Survey, failed, passed, scope string) {
	verdict := p.paint(doubt, "Cannot tell:")
	if survey.Failed(s) {
		verdict = p.paint(bad, failed)
	} else if survey.Passed(s) {
		verdict = p.paint(good, passed)
	}
	p.line("%s %s", verdict, scope)
	if len(s.GetFindings()) > 0 {
		p.line("")
	}
	p.findings(s)
}

// Findings prints a survey without a verdict.
func (p Printer) Findings(s *pb.Survey) error { return render(p, s, (*page).findings) }

func (p *page) findings(s *pb.Survey) {
	var rows [][]string
	for _, f := range s.GetFindings() {
		kind := kinds[f.GetKind()]
		line := f.GetCause()
		if f.GetDetail() != "" {
			line += " (" + f.GetDetail() + ")"
		}
		if f.GetNodeCount() > 0 {
			line += p.paint(faint, " ["+Names(f.GetNodes(), int(f.GetNodeCount()))+"]")
		}
		rows = append(rows, []string{p.paint(kind.tone, cmp.Or(kind.word, "other")), cmp.Or(f.GetSubject(), "-"), line})
		if f.GetAdvice() != "" {
			rows = append(rows, []string{"", "", f.GetAdvice()})
		}
	}
	p.table("", rows)
	if n := s.GetOmitted(); n > 0 {
		p.line("and %s", verdict.Count(n, "more finding"))
	}
}

// Names lists the first few of some nodes, of which there are so many in all.
func Names(nodes []string, all int) string {
	named := nodes[:min(len(nodes), namedNodes)]
	if all > len(named) {
		return fmt.Sprintf("%s and %d more", strings.Join(named, ", "), all-len(named))
	}
	return strings.Join(named, ", ")
}
