package survey

import (
	"fmt"
	"slices"
	"testing"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

func TestACauseThatManyNodesShareIsOneFinding(t *testing.T) {
	var tally Tally
	for n := 99; n >= 0; n-- {
		node := fmt.Sprintf("node-%02d", n)
		taken := Ports.Problem(Text{Cause: "taken", Detail: "on " + node})
		tally.Add(node, taken, Modes.Note(Text{Cause: "fine"}))
	}
	got := tally.Survey().GetFindings()
	if len(got) != 2 || got[0].GetNodeCount() != 100 || len(got[0].GetNodes()) != maxNamed || !slices.IsSorted(got[0].GetNodes()) || got[0].GetDetail() != "on node-00" {
		t.Errorf("the findings are %v", got)
	}
}

func TestAFloodOfLesserFindingsHidesNoGraveOne(t *testing.T) {
	var findings []*pb.Finding
	for n := range 2 * maxKept {
		findings = append(findings, Services.Warning(Text{Cause: fmt.Sprint(n)}))
	}
	findings = append(findings, Ports.Problem(Text{Cause: "taken"}))
	var ofCluster, ofNode Tally
	ofCluster.Add("", findings...)
	ofNode.AddExamination("node", Examination(findings...))
	for _, s := range []*pb.Survey{ofCluster.Survey(), ofNode.Survey()} {
		if !Failed(s) || len(s.GetFindings()) > maxListed+1 || len(s.GetFindings())+int(s.GetOmitted()) != len(findings) {
			t.Errorf("of %d findings, %d are listed and %d omitted, and the first is %v", len(findings), len(s.GetFindings()), s.GetOmitted(), s.GetFindings()[0])
		}
	}
}

func TestNoAnswerNeitherPassesNorFailsUnlessItIsIgnored(t *testing.T) {
	s := &pb.Survey{Findings: []*pb.Finding{NFT.Unknown(Text{})}}
	if Ignore(s, []Check{Calico}); Passed(s) || Failed(s) {
		t.Errorf("%v has a verdict", s)
	}
	if Ignore(s, []Check{NFT}); !Passed(s) {
		t.Errorf("%v does not pass", s)
	}
}
