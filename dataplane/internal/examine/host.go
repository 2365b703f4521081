package examine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/kubeproxy"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// check says what would go wrong on this host after a switch.
func (e *Examiner) check(ctx context.Context) (findings []*pb.Finding) {
	if err := e.paced(ctx, func() error {
		findings = slices.Concat(e.checkModes(ctx), e.checkNFT(), e.checkCNI(), e.checkNeighbours(ctx))
		return nil
	}); err != nil {
		return []*pb.Finding{survey.Agents.Failure(err)}
	}
	return slices.Concat(findings, e.checkPorts(ctx), e.checkReplicas(ctx))
}

func (e *Examiner) usesNFTables() bool { return e.Mode.Name == string(kubeproxy.NFTables) }

func (e *Examiner) checkModes(ctx context.Context) (findings []*pb.Finding) {
	var able []string
	for _, mode := range modes.All() {
		switch lacks, own := mode.Lacks(ctx), mode.Name == e.Mode.Name; {
		// A live agent has tried its own mode, which is better proof.
		case lacks == "" || (own && !e.Shadow):
			able = append(able, mode.Name)
		case own:
			findings = append(findings, survey.Modes.Problem(survey.Text{
				Cause:  fmt.Sprintf("%s mode needs %s", mode.Name, lacks),
				Advice: "Give the host that, or set agent.config.mode to a mode that it can run.",
			}))
		}
	}
	if len(able) == 0 {
		able = []string{"no mode"}
	}
	return append(findings, survey.Modes.Note(survey.Text{
		Cause: fmt.Sprintf("Linux %s can run %s; the agent's mode is %s", host.KernelRelease(), strings.Join(able, ", "), e.Mode.Name),
	}))
}

var (
	// The host's nft cannot be run from a pod, but its version is the only such string in the file.
	versionString = regexp.MustCompile(`\x00(\d+\.\d+\.\d+)\x00`)
	oldestNFT     = version.MustParseGeneric("1.0.3")
)

func (e *Examiner) checkNFT() []*pb.Finding {
	program, err := os.ReadFile(filepath.Join(e.HostRoot, "usr/sbin/nft"))
	if errors.Is(err, fs.ErrNotExist) {
		return []*pb.Finding{survey.NFT.Note(survey.Text{Cause: "the host has no /usr/sbin/nft"})}
	}
	match := versionString.FindSubmatch(program)
	switch {
	case match == nil && e.usesNFTables():
		return []*pb.Finding{survey.NFT.Warning(survey.Text{
			Cause: "the version of the host's nft cannot be read", Advice: fmt.Sprintf("Run nft --version on the host. It must be %s or newer.", oldestNFT),
		})}
	case match == nil:
		return nil
	}
	if found, err := version.ParseGeneric(string(match[1])); err == nil && found.LessThan(oldestNFT) && e.usesNFTables() {
		return []*pb.Finding{survey.NFT.Problem(survey.Text{
			Cause:  fmt.Sprintf("the host has nft %s, which crashes on a node in nftables mode", found),
			Advice: fmt.Sprintf("Upgrade the host's nftables to %s or newer, or use iptables mode.", oldestNFT),
		})}
	}
	return []*pb.Finding{survey.NFT.Note(survey.Text{Cause: fmt.Sprintf("the host has nft %s", match[1])})}
}

var markChainSetting = regexp.MustCompile(`"externalSetMarkChain"\s*:\s*"` + kubeproxy.MarkChain.Name + `"`)

func markChainProblem(evidence string) *pb.Finding {
	return survey.MarkChain.Problem(survey.Text{
		Cause: "the CNI's host ports use kube-proxy's chain " + kubeproxy.MarkChain.Name + ", so pods with a hostPort would fail to start", Detail: evidence,
		Advice: "Remove externalSetMarkChain from the CNI's configuration. If only older pods still use the chain, pass --ignore=" + string(survey.MarkChain) + ".",
	})
}

func (e *Examiner) checkCNI() (findings []*pb.Finding) {
	const folder = "/etc/cni/net.d"
	files, _ := os.ReadDir(filepath.Join(e.HostRoot, folder)) // the rules are checked too, for a CNI that keeps its files elsewhere
	for _, file := range files {
		if !slices.Contains([]string{".conf", ".conflist", ".json"}, filepath.Ext(file.Name())) {
			continue
		}
		path := filepath.Join(folder, file.Name())
		if content, err := os.ReadFile(filepath.Join(e.HostRoot, path)); err != nil {
			findings = append(findings, survey.MarkChain.Failure(err))
		} else if markChainSetting.Match(content) {
			findings = append(findings, markChainProblem("in "+path))
		}
	}
	return findings
}
