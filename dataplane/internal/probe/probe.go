// Package probe answers `switchyard explain --probe`: it opens TCP connections to one Service, and closes
// them without sending anything. It takes every address from the node's own view, and none from the question.
package probe

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	dialTimeout = 2 * time.Second
	// An agent makes burst probes at once, and then one in each period.
	period = 2 * time.Second
	burst  = 5
)

// Prober is safe for concurrent use.
type Prober struct {
	stack   func(state.Name) state.Stack
	limiter *rate.Limiter
	// ignoreExternalIPs says that such an address leads to whichever machine has it.
	ignoreExternalIPs bool
}

// New takes the way to read the node's view.
func New(stack func(state.Name) state.Stack, ignoreExternalIPs bool) *Prober {
	return &Prober{stack, rate.NewLimiter(rate.Every(period), burst), ignoreExternalIPs}
}

// Probe takes about dialTimeout at most.
func (p *Prober) Probe(ctx context.Context, request *pb.ProbeRequest) *pb.NodeProbe {
	if !p.limiter.Allow() {
		return &pb.NodeProbe{Error: fmt.Sprintf("its agent makes one probe in %s, after the first %d; try again", period, burst)}
	}
	plan, err := p.plan(request)
	if err != nil {
		return &pb.NodeProbe{Error: state.ReportText(err.Error())}
	}
	result := &pb.NodeProbe{Endpoints: uint32(plan.usable), FrontendsOmitted: uint32(plan.omitted)}
	for _, target := range plan.empty {
		result.Steps = append(result.Steps, &pb.ProbeStep{Kind: pb.ProbeStep_KIND_NO_ENDPOINT, Target: target.String(), Failure: "it has no endpoint"})
	}
	var dials sync.WaitGroup
	try := func(kind pb.ProbeStep_Kind, targets []netip.AddrPort) {
		for _, target := range targets {
			step := &pb.ProbeStep{Kind: kind, Target: target.String()}
			result.Steps = append(result.Steps, step)
			dials.Go(func() { dial(ctx, step) })
		}
	}
	try(pb.ProbeStep_KIND_FRONTEND, plan.frontends)
	try(pb.ProbeStep_KIND_ENDPOINT, plan.endpoints)
	result.Steps = append(result.Steps, blanketDrops(ctx, plan.families)...)
	dials.Wait()
	return result
}

func dial(ctx context.Context, step *pb.ProbeStep) {
	began := time.Now()
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", step.GetTarget())
	step.Took = durationpb.New(time.Since(began))
	if errno, failed := errors.AsType[syscall.Errno](err); failed {
		step.Failure = errno.Error()
	} else if err != nil {
		step.Failure = fmt.Sprint("no answer in ", dialTimeout)
	} else {
		_ = conn.Close()
	}
}

// blanketDrops has only failures. A chain that cannot be read is no evidence either way.
func blanketDrops(ctx context.Context, families []state.Family) (steps []*pb.ProbeStep) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	for _, family := range families {
		for _, variant := range []xtables.Variant{xtables.NFT, xtables.Legacy} {
			if rule, _ := xtables.BlanketDrop(ctx, family, variant); rule != "" {
				steps = append(steps, &pb.ProbeStep{
					Kind: pb.ProbeStep_KIND_FORWARDING, Target: fmt.Sprintf("FORWARD in %s, iptables-%s", family, variant),
					Failure: state.ReportText("another program drops pods' traffic: " + rule),
				})
			}
		}
	}
	return steps
}
