// Package probe answers `switchyard explain --probe`: it opens TCP connections to one Service, and closes
// them without sending anything. It takes every address from the node's own view, and none from the question.
package probe

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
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
	maxFrontends = 4
	maxEndpoints = 8
	dialTimeout  = 2 * time.Second
	// An agent makes burst probes at once, and then one in each period.
	period = 2 * time.Second
	burst  = 5
)

// Prober is safe for concurrent use.
type Prober struct {
	stack   func(state.Name) state.Stack
	limiter *rate.Limiter
}

// New takes the way to read the node's view.
func New(stack func(state.Name) state.Stack) *Prober {
	return &Prober{stack, rate.NewLimiter(rate.Every(period), burst)}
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
	result := &pb.NodeProbe{Endpoints: uint32(plan.usable)}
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

type plan struct {
	frontends, endpoints []netip.AddrPort
	usable               int
	families             []state.Family
}

// plan picks the ClusterIPs, unless the request names some frontends, and a sample of their endpoints.
func (p *Prober) plan(request *pb.ProbeRequest) (plan plan, _ error) {
	var all, local, named []netip.AddrPort
	node, _ := p.stack(state.Unnamed).Node() // a record that cannot be read has no addresses
	for _, family := range state.Families {
		service, err := p.stack(state.Name(request.GetService())).Resolve(family)
		if err != nil {
			return plan, err
		} else if service == nil {
			continue
		}
		plan.families = append(plan.families, family)
		for _, port := range service.Ports {
			frontends := chosen(port, request.GetOnly(), node.Addrs)
			if port.Protocol != state.TCP || len(frontends) == 0 {
				continue
			}
			endpoints := port.Cluster
			if service.InternalLocal && frontends[0].Kind == state.ClusterIP {
				endpoints = port.Local
			}
			for _, f := range frontends {
				plan.frontends = append(plan.frontends, f.AddrPort())
			}
			all, local = append(all, endpoints.Slice()...), append(local, port.Local.Slice()...)
		}
	}
	switch {
	case len(plan.families) == 0:
		return plan, errors.New("its view has no such Service")
	case len(plan.frontends) == 0:
		return plan, errors.New("the Service has no such TCP frontend there, and only TCP can be probed")
	}
	for _, endpoint := range all {
		if slices.Contains(request.GetOnly(), endpoint.String()) {
			named = append(named, endpoint)
		}
	}
	plan.usable, plan.frontends = len(all), plan.frontends[:min(len(plan.frontends), maxFrontends)]
	if len(named) > 0 {
		all = named
	}
	plan.endpoints = sample(all, local)
	return plan, nil
}

// chosen gives a NodePort the node's address.
func chosen(port state.Port, only []string, nodeAddrs []netip.Addr) (frontends []state.Frontend) {
	isEndpoint := func(text string) bool {
		target, _ := netip.ParseAddrPort(text) // no endpoint is invalid
		return port.Cluster.Has(target) || port.Local.Has(target)
	}
	for _, f := range port.Frontends {
		if !slices.Contains(only, f.Address()) && (f.Kind != state.ClusterIP || (len(only) > 0 && !slices.ContainsFunc(only, isEndpoint))) {
			continue
		}
		if i := slices.IndexFunc(nodeAddrs, func(addr netip.Addr) bool { return addr.Is4() == f.Addr.Is4() }); f.Kind == state.NodePort && i >= 0 {
			f.Addr = nodeAddrs[i]
		}
		if !f.Addr.IsUnspecified() {
			frontends = append(frontends, f)
		}
	}
	return frontends
}

// sample has one of the node's own endpoints if there is any, since that tells the network from the pods.
func sample(all, local []netip.AddrPort) []netip.AddrPort {
	rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	if i := slices.IndexFunc(all, func(e netip.AddrPort) bool { return slices.Contains(local, e) }); i > 0 {
		all[0], all[i] = all[i], all[0]
	}
	return slices.Compact(slices.SortedFunc(slices.Values(all[:min(len(all), maxEndpoints)]), netip.AddrPort.Compare))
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
					Failure: state.ReportText("another program's rule drops pods' traffic: " + rule),
				})
			}
		}
	}
	return steps
}
