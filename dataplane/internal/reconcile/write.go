package reconcile

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// maxTriggers bounds the latency samples that wait while writes fail.
const maxTriggers = 1 << 16

// stage tells the back end what has changed. It reports whether it considered
// every Service, which happens only when the node itself has changed.
func (r *Reconciler) stage(batch desired.Batch) (full bool, err error) {
	// The batch has left the queue, so it is staged even if the node cannot be read.
	nodeBefore := r.node.Node
	full, err = r.refreshNode(batch)
	changes := make([]backend.Change, 0, len(batch.Services))
	for name, stack := range batch.Services {
		service, unreadable := r.resolve(name, stack)
		if unreadable != nil {
			r.isolate(name, unreadable)
		} else if i := r.isolated[name]; i != nil {
			i.retrying = true
		}
		if old := r.staged[name]; !old.Equal(service) {
			changes = append(changes, backend.Change{Old: old, New: service})
			if len(r.triggers) < maxTriggers {
				r.triggers = append(r.triggers, batch.Triggers[name]...)
			}
		}
	}
	if full {
		changes = r.withAffected(changes, nodeBefore)
	}
	if full || len(changes) > 0 {
		r.stageChanges(changes)
	}
	if binder, ok := r.Backend.(backend.NodePortBinder); ok && batch.AddressesChanged {
		binder.AddressesChanged()
		r.escalate(dirty)
	}
	return full, err
}

// resolve returns a Service as this node forwards it, or nil if it does not exist in this family.
func (r *Reconciler) resolve(name state.Name, stack state.Stack) (*state.Service, error) {
	service, err := r.resolver.Resolve(name, stack)
	if service != nil && r.IgnoreExternalIPs {
		service.ExternalIPs = nil
		for i := range service.Ports {
			port := &service.Ports[i]
			port.Frontends = slices.DeleteFunc(port.Frontends, func(f state.Frontend) bool { return f.Kind == state.ExternalIP })
		}
	}
	return service, err
}

// nodeInfo is the node as the back end has been told of it.
type nodeInfo struct {
	backend.Node
	records state.Stack // the Node's and the cluster's
	current bool        // Node was made from those, and from the host's current addresses
	pods    localPods   // followed only for the drain hook
}

// refreshNode brings r.node up to date, and reports whether it has changed.
func (r *Reconciler) refreshNode(batch desired.Batch) (changed bool, _ error) {
	if records, ok := batch.Services[state.Unnamed]; ok {
		r.node.records, r.node.current = records, false
	}
	podsChanged := r.DrainPort != 0 && r.node.pods.follow(r.Family, batch.Services)
	node := r.node.Node
	switch {
	case !r.node.current || batch.AddressesChanged:
		var err error
		node, err = r.NodeSource.Describe(r.Family, r.node.records)
		if r.node.current = err == nil; err != nil {
			return false, err
		}
	case !podsChanged:
		return false, nil
	}
	if r.DrainPort != 0 {
		node.Drain = backend.Drain{Port: r.DrainPort, Pods: r.node.pods.prefixes(node)}
	}
	if node.Equal(r.node.Node) {
		return false, nil
	}
	r.node.Node = node
	return true, nil
}

// withAffected adds to changes the other Services whose objects depend on how the node has changed.
func (r *Reconciler) withAffected(changes []backend.Change, before backend.Node) []backend.Change {
	_, binds := r.Backend.(backend.NodePortBinder)
	movesNodePorts := binds && !slices.Equal(before.NodePortAddrs, r.node.NodePortAddrs)
	changed := make(map[state.Name]bool, len(changes))
	for _, change := range changes {
		changed[change.Name()] = true
	}
	for name, service := range r.staged {
		if (r.node.Affects(before, service) || (movesNodePorts && service.HasNodePort())) && !changed[name] {
			changes = append(changes, backend.Change{Old: service, New: service})
		}
	}
	return changes
}

func (r *Reconciler) stageChanges(changes []backend.Change) {
	if r.replaced == nil {
		r.replaced = make(map[state.Name]*state.Service, len(changes))
	}
	for _, change := range changes {
		name := change.Name()
		if _, stagedBefore := r.replaced[name]; !stagedBefore {
			r.replaced[name] = change.Old
		}
		r.staged[name] = change.New
		if change.New == nil {
			delete(r.staged, name)
		}
	}
	r.Backend.Stage(r.node.Node, changes)
	r.Flows.Expect(changes)
	r.escalate(dirty)
}

// write commits what is staged, less the Services that the kernel refuses.
func (r *Reconciler) write(ctx context.Context) error {
	if r.phase == resyncing {
		if _, err := r.readBack(ctx); err != nil {
			return err
		}
	}
	for {
		err := r.Backend.Commit(ctx)
		if refusal, ok := errors.AsType[backend.Refusal](err); !ok || !r.unstage(refusal) {
			return err
		}
	}
}

// announce tells those who depend on the kernel's state that what was staged is
// now there. It returns the number of Services that changed.
func (r *Reconciler) announce() int {
	changes := make([]backend.Change, 0, len(r.replaced))
	for name, old := range r.replaced {
		changes = append(changes, backend.Change{Old: old, New: r.staged[name]})
	}
	r.Flows.Changed(r.node.Node, changes)
	if r.phase == repairing {
		// Flows that began while rules were missing were never translated.
		r.Flows.SuspectAll()
	}
	r.updateHealthPorts()
	r.metrics.observeChanges(changes, r.triggers)
	if r.lastWrite.IsZero() {
		close(r.firstWrite)
	}
	r.replaced, r.triggers, r.lastWrite = nil, nil, time.Now()
	return len(changes)
}

// updateHealthPorts has the health-check node ports answer for what is staged.
func (r *Reconciler) updateHealthPorts() {
	services := make(map[state.Name]*state.Service, len(r.replaced))
	for name := range r.replaced {
		services[name] = r.staged[name]
	}
	r.HealthPorts.Update(r.node.Node, services)
}
