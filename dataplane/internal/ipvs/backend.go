// Package ipvs forwards Services with the kernel's IP Virtual Server.
//
// Each frontend is a virtual server, and its address is bound to the dummy link
// kube-ipvs0 so that packets for it reach IPVS. A few iptables rules do the
// rest by looking packets up in ipsets: SNAT, source ranges and filtering.
//
// The kernel does not say who owns a virtual server or an address, so two of the
// ipsets list ours. An object enters its ipset before it is made, and leaves it
// after it is deleted. The package deletes nothing else, except what the ipsets
// of a stopped kube-proxy list.
//
// model.go, server.go and rules.go are pure: they say what should exist.
// commit.go, readback.go and audit.go compare that with the kernel and write to it.
// drainer.go and routes.go are for a node that leaves IPVS for another mode.
package ipvs

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Options are the settings that only this mode has.
type Options struct {
	Variant xtables.Variant
	// Scheduler is the kernel's name for one; empty means "rr".
	Scheduler string
	// StrictARP stops the node answering ARP for Service addresses.
	StrictARP bool
	// ExcludeCIDRs hold other programs' virtual servers. One that is found there
	// is adopted only if kube-proxy's ipsets record it.
	ExcludeCIDRs []netip.Prefix
	// The timeouts are the whole host's. Zero leaves one alone.
	TCPTimeout, TCPFinTimeout, UDPTimeout time.Duration
	// KubeProxyRunning is asked before every Commit. Nil means that it never runs.
	KubeProxyRunning func() bool
	// KubeProxyAbsent, if set, reports that the node had nothing of kube-proxy's
	// when it was last examined. Its ipsets then mean that it has just started.
	KubeProxyAbsent func() bool
}

func (o Options) scheduler() string { return cmp.Or(o.Scheduler, "rr") }

// Backend is a backend.Backend.
type Backend struct {
	settings backend.Settings
	options  Options
	kernel   *kernel
	// auditor has the sockets on which an audit makes listings, without the lock.
	auditor *kernel
	rules   *xtables.Ruleset
	model   *model

	// owned are the virtual servers that we may change and delete. They stay ours
	// even if the ipset that lists them is flushed.
	owned set[state.Socket]
	// draining are the virtual servers with destinations whose connections have yet to end.
	draining       set[state.Socket]
	lastDrainCheck time.Time

	initialised   bool // the link and the ipsets exist
	committed     bool // a Commit has succeeded
	needsReadBack bool // the kernel must be read before it is next written
	addrsChanged  bool // the other links' addresses must be read again
}

// New checks that the host has all that the mode needs, sets sysctls and timeouts,
// and opens sockets in the calling thread's network namespace.
func New(ctx context.Context, settings backend.Settings, options Options) (*Backend, error) {
	k, program, err := prepare(ctx, settings.Family, options, settings.Log)
	if err != nil {
		return nil, err
	}
	auditor, err := openKernel(settings.Family)
	if err != nil {
		return nil, errors.Join(err, k.close())
	}
	b := &Backend{
		settings: settings, options: options, kernel: k, auditor: auditor,
		rules: xtables.NewRuleset(program, chainPrefix, hooks, settings.Metrics),
		model: newModel(),
		owned: set[state.Socket]{}, draining: set[state.Socket]{},
		needsReadBack: true,
	}
	b.stageRules()
	return b, nil
}

func (b *Backend) Stage(node backend.Node, changes []backend.Change) {
	if rulesChanged := b.model.stage(node, changes); rulesChanged {
		b.stageRules()
	}
}

func (b *Backend) stageRules() {
	for chain, rules := range render(b.settings, b.model.node, b.model.detours) {
		b.rules.Set(chain, rules)
	}
}

// AddressesChanged says that another link may have gained or lost an address. Listing
// them for every Commit would mean reading past every Service's.
func (b *Backend) AddressesChanged() { b.addrsChanged = true }

func (b *Backend) Close() error { return errors.Join(b.kernel.close(), b.auditor.close()) }

type set[K comparable] map[K]struct{}

func (s set[K]) add(key K) { s[key] = struct{}{} }

func (s set[K]) has(key K) bool {
	_, found := s[key]
	return found
}
