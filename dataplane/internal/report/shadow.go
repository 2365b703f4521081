package report

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/examine"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// lookPeriod is how often a shadow sees whether kube-proxy runs.
const lookPeriod = 5 * time.Second

// Shadow is the stream.Reporter of an agent that writes nothing. It never reports
// a revision as applied, so that no replica of any release counts it as in sync.
type Shadow struct {
	Mode      string
	Desired   *desired.State
	Examiner  *examine.Examiner
	KubeProxy takeover.Addresses
	// ReportDue must not block.
	ReportDue func()

	proxy atomic.Int32 // a pb.Proxy
}

// Run follows kube-proxy until ctx ends.
func (s *Shadow) Run(ctx context.Context) {
	for gap := time.Duration(0); pause.For(ctx, gap); gap = lookPeriod {
		node, _ := s.Desired.Stack(state.Unnamed).Node() // a record that cannot be read has no addresses
		proxy := pb.Proxy_PROXY_NONE
		if takeover.Look(ctx, s.KubeProxy, node.Addrs).Running {
			proxy = pb.Proxy_PROXY_KUBE_PROXY
		}
		if s.proxy.Swap(int32(proxy)) != int32(proxy) {
			s.ReportDue()
		}
	}
}

func (s *Shadow) Report() *pb.Report { return &pb.Report{Proxy: pb.Proxy(s.proxy.Load())} }

// Answer passes a barrier at once, since there is no write to wait for.
func (s *Shadow) Answer(ctx context.Context, question *pb.Question) (*pb.Answer, error) {
	answer := &pb.Answer{Id: question.GetId(), Examination: s.Examiner.Examine(ctx, question)}
	if question.GetReadKernel() {
		answer.Kernel = &pb.KernelReading{Mode: s.Mode, Error: "its agent is a shadow, and writes nothing; `switchyard diff` reads kube-proxy's rules"}
	}
	if question.GetProbe() != nil {
		answer.Probe = &pb.NodeProbe{Error: "its agent is a shadow, which opens no connection"}
	}
	return answer, nil
}
