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
	// limit is how long a proxy gets for any one step.
	limit time.Duration
	// samples is the most changes that are timed for one figure, and window about
	// how long that may take.
	samples int
	window  time.Duration
	// churnRate is the changes a second to other Services, for a node's figures under churn.
	// Without any, a node is measured only at its start and while idle.
	churnRate rate.Limit
	// rollout is the number of pods in the rolling update.
	rollout int

	seed uint64
	only *regexp.Regexp
}

// stage is what is measured on one workload.
type stage struct {
	workload   workload
	contenders []contender
	fleets     []int // numbers of simulated agents, rising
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

func contenders(modes ...proxy.Mode) (all []contender) {
	for _, mode := range modes {
		all = append(all, contender{Mode: mode}, contender{Peer: true, Mode: mode}, contender{Peer: true, Mode: mode, Eager: true})
	}
	return all
}

var (
	everyone = contenders(proxy.NFTables, proxy.IPTablesNFT, proxy.IPTablesLegacy)

	small, large = uniform(1000), uniform(10000)
	emulated     = workload{name: "500 Services, emulated", build: uniform(500).build}

	plans = map[string]plan{
		"tiny": {
			limit: 2 * time.Minute, samples: 1, window: time.Second, churnRate: 20, rollout: 10,
			stages: []stage{{uniform(10), contenders(proxy.NFTables)[:2], []int{10}}},
		},
		"quick": {
			limit: time.Minute, samples: 5, window: 6 * time.Second, churnRate: 20, rollout: 200,
			stages: []stage{{small, everyone, []int{1000}}},
		},
		"full": {
			limit: 5 * time.Minute, samples: 15, window: 20 * time.Second, churnRate: 20, rollout: 1000,
			stages: []stage{
				{small, everyone, []int{5000}},
				{oneHuge(5000), everyone, nil},
				{large, everyone, []int{1000, 5000, 15000}},
			},
		},
		// This one is for scripts/with-ipvs-kernel, where churn and packets would measure the emulator.
		"emulated": {
			limit: 20 * time.Minute, samples: 5, window: time.Minute,
			stages: []stage{{emulated, contenders(proxy.IPVS), nil}},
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
		p.stages = []stage{{w, p.stages[0].contenders, nil}}
	}
	var err error
	if p.only, err = regexp.Compile(o.only); err != nil {
		return p, fmt.Errorf("--only: %w", err)
	}
	p.seed, p.limit = o.seed, cmp.Or(o.limit, p.limit)
	return p, nil
}

func (p plan) runStage(ctx context.Context, s stage, results *results) error {
	nodeTitle := func(c contender) string { return fmt.Sprintf("%s: %s", s.workload.name, c) }
	fleetTitle := func(agents int) string { return fmt.Sprintf("%s: %d simulated agents", s.workload.name, agents) }
	contenders := slices.DeleteFunc(slices.Clone(s.contenders), func(c contender) bool { return !p.only.MatchString(nodeTitle(c)) })
	fleets := slices.DeleteFunc(slices.Clone(s.fleets), func(agents int) bool { return !p.only.MatchString(fleetTitle(agents)) })
	if len(contenders)+len(fleets) == 0 {
		return nil
	}
	progress("%s: loading an API server", s.workload.name)
	c, err := newTestbed(ctx, p, s.workload)
	if err != nil {
		return err
	}
	defer c.Lab.Close()
	for _, who := range contenders {
		progress("%s", nodeTitle(who))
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
		progress("%s", fleetTitle(agents))
		result, err := c.measureFleet(ctx, agents)
		if results.Fleets = append(results.Fleets, result); err != nil {
			return fmt.Errorf("%d simulated agents: %w", agents, err)
		}
	}
	return nil
}
