package main

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// plan is what one run measures, and how patiently.
type plan struct {
	stages []stage
	views  []fleetView
	// limit is how long a proxy gets for any one step.
	limit time.Duration
	// samples is how often a change is made for a figure of an idle node, and window about
	// how long any figure may take.
	samples int
	window  time.Duration
	// churnRate is the changes a second to other Services, for a node's figures under churn.
	// Without any, only a node's start and its syncs are timed.
	churnRate rate.Limit
	// rollout is the number of pods in the rolling update.
	rollout int
	// auditPeriod, if set, replaces the agent's sync period.
	auditPeriod time.Duration

	seed uint64
	// chosen says whether to run the measurement that has a title.
	chosen func(title string) bool
}

// stage is what is measured on one workload.
type stage struct {
	workload   workload
	contenders []contender
	fleets     []int // numbers of simulated agents, rising
	// kinds are further kinds of change, whose cost counts the replica too.
	kinds []kind
	// apiFlags are further flags for the API server.
	apiFlags []string
	// packets also has the cost of packets, and of the stream's bytes, measured.
	packets bool
}

// step measures some figures, and is known by the first.
type step struct {
	first figure
	run   func(context.Context) error
}

// contender is a proxy with its settings.
type contender struct {
	Peer bool       `json:"kubeProxy"`
	Mode proxy.Mode `json:"mode"`
	// Eager sets kube-proxy's minimum sync period to zero, which is Switchyard's default.
	Eager bool `json:"eager,omitempty"`
}

func (c contender) String() string {
	switch {
	case !c.Peer:
		return "Switchyard " + string(c.Mode)
	case c.Eager:
		return "kube-proxy " + string(c.Mode) + ", no pause"
	}
	return "kube-proxy " + string(c.Mode)
}

func ours(mode proxy.Mode) contender  { return contender{Mode: mode} }
func peers(mode proxy.Mode) contender { return contender{Peer: true, Mode: mode} }

var (
	small, large, largest = mix(1000), mix(10000), mix(50000)
	limits                = atTheLimits(100, 10000)
	twoSizes              = workload{name: "two large Services", build: mix(100).build}
	emulated              = workload{name: "mix of 500, emulated", build: mix(500).build}

	ofHundreds, ofThousands = endpointOf(500), endpointOf(50000)
	// The benchmark needs a socket for each agent, and machines often allow a process 20,000.
	smallView, largeView = fleetView{5000, 5000}, fleetView{65000, 19000}

	nftables = ours(proxy.NFTables)
	// Without its pause, iptables-legacy is kube-proxy's quickest mode on every workload here.
	quickestPeer = contender{Peer: true, Mode: proxy.IPTablesLegacy, Eager: true}
	ourModes     = []contender{nftables, ours(proxy.IPTablesNFT), ours(proxy.IPTablesLegacy)}
	peerModes    = []contender{peers(proxy.NFTables), peers(proxy.IPTablesNFT), peers(proxy.IPTablesLegacy), quickestPeer}

	plans = map[string]plan{
		"tiny": {
			limit: 2 * time.Minute, samples: 1, window: time.Second, churnRate: 20, rollout: 10, auditPeriod: time.Second,
			stages: []stage{{workload: mix(10), contenders: []contender{nftables, peers(proxy.NFTables)}, fleets: []int{10}, packets: true}},
			views:  []fleetView{{20, 10}},
		},
		"quick": {
			limit: time.Minute, samples: 5, window: 6 * time.Second, churnRate: 20, rollout: 200, auditPeriod: 5 * time.Second,
			stages: []stage{{workload: small, contenders: slices.Concat(ourModes, peerModes), fleets: []int{1000}, packets: true}},
		},
		"full": {
			limit: 4 * time.Minute, samples: 5, window: 15 * time.Second, churnRate: 20, rollout: 1000,
			stages: []stage{
				{workload: small, contenders: slices.Concat(ourModes, peerModes), packets: true},
				{workload: twoSizes, contenders: []contender{nftables}, kinds: []kind{ofHundreds, ofThousands}},
				{workload: limits, contenders: []contender{nftables}},
				// At this size kube-proxy's other modes do not finish starting within the limit.
				{workload: large, contenders: append(slices.Clip(ourModes), peers(proxy.IPTablesLegacy)), fleets: []int{5000, 15000}},
				// Since 1.33, making a Service costs the API server time for each that exists. Loading these would take an hour.
				{workload: largest, contenders: []contender{nftables}, apiFlags: []string{"--emulated-version=1.32"}},
			},
			views: []fleetView{smallView, largeView},
		},
		// This one is for scripts/with-ipvs-kernel, where churn and packets would measure the emulator.
		"emulated": {
			limit:  20 * time.Minute,
			stages: []stage{{workload: emulated, contenders: []contender{ours(proxy.IPVS), peers(proxy.IPVS)}}},
		},
	}
)

func choosePlan(o options) (plan, error) {
	p, known := plans[o.plan]
	if !known {
		return p, fmt.Errorf("there is no plan %q (see --help)", o.plan)
	}
	if o.dump != "" {
		w, err := fromDump(o.dump)
		if err != nil {
			return p, fmt.Errorf("--dump: %w", err)
		}
		p.stages, p.views = []stage{{workload: w, contenders: p.stages[0].contenders, packets: p.stages[0].packets}}, nil
	}
	only, err := regexp.Compile(o.only)
	if err != nil {
		return p, fmt.Errorf("--only: %w", err)
	}
	needed, err := neededFor(o.target)
	if err != nil {
		return p, fmt.Errorf("--target: %w", err)
	}
	p.chosen = func(title string) bool { return only.MatchString(title) && (o.target == "" || needed[title]) }
	p.seed, p.limit = o.seed, cmp.Or(o.limit, p.limit)
	return p, nil
}

func nodeTitle(workload string, c contender) string { return fmt.Sprintf("%s: %s", workload, c) }

func fleetTitle(workload string, agents int) string {
	return fmt.Sprintf("%s: %d simulated agents", workload, agents)
}

func (p plan) runViews(ctx context.Context, results *results) error {
	for _, v := range p.views {
		if !p.chosen(v.title()) {
			continue
		}
		progress("%s", v.title())
		result, err := p.measureView(ctx, v)
		if results.Views = append(results.Views, result); err != nil {
			return fmt.Errorf("%s: %w", v.title(), err)
		}
	}
	return nil
}

func (p plan) runStage(ctx context.Context, s stage, results *results) error {
	name := s.workload.name
	contenders := slices.DeleteFunc(slices.Clone(s.contenders), func(c contender) bool { return !p.chosen(nodeTitle(name, c)) })
	fleets := slices.DeleteFunc(slices.Clone(s.fleets), func(agents int) bool { return !p.chosen(fleetTitle(name, agents)) })
	if len(contenders)+len(fleets) == 0 {
		return nil
	}
	progress("%s: loading an API server", s.workload.name)
	c, err := newTestbed(ctx, p, s)
	if err != nil {
		return err
	}
	defer c.Lab.Close()
	for _, who := range contenders {
		progress("%s", nodeTitle(name, who))
		result, err := c.measureNode(ctx, who)
		if err != nil {
			return fmt.Errorf("%s: %w", who, err)
		}
		results.Nodes = append(results.Nodes, result)
	}
	if err := c.timePackets(ctx); err != nil {
		return fmt.Errorf("%s: %w", firstPacket, err)
	}
	for _, agents := range fleets {
		progress("%s", fleetTitle(name, agents))
		result, err := c.measureFleet(ctx, agents)
		if results.Fleets = append(results.Fleets, result); err != nil {
			return fmt.Errorf("%d simulated agents: %w", agents, err)
		}
	}
	return nil
}
