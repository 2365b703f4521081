package membership

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"
	"k8s.io/client-go/util/retry"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	grpcPortName = "grpc"

	reconcilePeriod = time.Second
	// controllerGrace is the time that the EndpointSlice controller gets to list a
	// new pod, or to replace a deleted slice.
	controllerGrace = 3 * time.Second
	// deadAfter is how long an entry may take no connection before it is removed.
	deadAfter   = 20 * time.Second
	dialTimeout = 2 * time.Second
)

// Bootstrap keeps a replica in a slice of its Service while the EndpointSlice
// controller does not list it.
//
// With an external cloud provider, a pod on the host's network has no IP until the
// cloud controller has run. That controller may need a ClusterIP, which needs an
// agent, which needs to find a replica. So the chart makes an empty slice for each
// IP family, and the replicas write themselves into it.
//
// Bootstrap decides from the slices that the replica watches anyway, and makes a
// request only when a bootstrap slice has to change.
type Bootstrap struct {
	self    Self
	service state.Name
	store   *store.Store
	client  discoveryclient.EndpointSliceInterface
	log     *zap.Logger

	lastListed time.Time // by the controller, or else when this replica started
	// entered is the last address that this replica has written.
	entered netip.Addr
	// refusing has the entries that take no connection, and since when.
	refusing map[netip.AddrPort]time.Time
}

// NewBootstrap returns a Bootstrap that does nothing until Run.
func NewBootstrap(self Self, service state.Name, store *store.Store, client discoveryclient.EndpointSlicesGetter, log *zap.Logger) *Bootstrap {
	namespace, _ := service.Split()
	return &Bootstrap{self: self, service: service, store: store, client: client.EndpointSlices(namespace), log: log, lastListed: time.Now()}
}

// Run keeps the bootstrap slices right until ctx ends, and then takes this replica out.
func (b *Bootstrap) Run(ctx context.Context) {
	for gap := reconcilePeriod; pause.For(ctx, gap); {
		err := b.reconcile(ctx)
		if err == nil {
			gap = reconcilePeriod
			continue
		}
		if gap == reconcilePeriod && ctx.Err() == nil {
			b.log.Warn("Cannot update a bootstrap slice; agents find only the replicas whose pods have an IP", zap.Error(err))
		}
		gap = min(2*gap, maxRetryPause)
	}
	if b.entered.IsValid() {
		// If this fails, the other replicas remove the entry.
		_ = b.update(context.WithoutCancel(ctx), state.FamilyOf(b.entered), []netip.Addr{b.entered}, netip.Addr{})
	}
}

// entry is one endpoint of the replicas' Service.
type entry struct {
	socket netip.AddrPort
	node   string
}

// sameReplica relies on the host ports, which allow one replica on a node.
func (e entry) sameReplica(other entry) bool {
	return e.socket.Addr() == other.socket.Addr() || (e.node != "" && e.node == other.node)
}

func entriesOf(slice *objects.Slice) (entries []entry) {
	var port uint16
	for _, p := range slice.Ports {
		if p.Name == grpcPortName {
			port = p.Port
		}
	}
	for _, endpoint := range slice.Endpoints {
		entries = append(entries, entry{netip.AddrPortFrom(endpoint.Addr, port), endpoint.Node})
	}
	return entries
}

func (b *Bootstrap) sliceName(family state.Family) state.Name {
	return b.service + state.Name("-bootstrap-"+strings.ToLower(family.String()))
}

func (b *Bootstrap) reconcile(ctx context.Context) error {
	var listed []entry // by the controller
	bootstrap := map[state.Family][]entry{}
	_, all := b.store.ServiceAndSlices(b.service)
	for _, slice := range all {
		if slice.Name == b.sliceName(slice.Family) {
			bootstrap[slice.Family] = entriesOf(slice)
		} else {
			listed = append(listed, entriesOf(slice)...)
		}
	}
	if len(bootstrap) == 0 {
		return nil
	}
	own, err := b.ownEntry(ctx, listed)
	failures := []error{err}
	refusing := map[netip.AddrPort]time.Time{}
	for family, entries := range bootstrap {
		var remove []netip.Addr
		for _, e := range entries {
			replaced := slices.ContainsFunc(listed, e.sameReplica) || e.sameReplica(own)
			if e != own && (replaced || b.isDead(ctx, e.socket, refusing)) {
				remove = append(remove, e.socket.Addr())
			}
		}
		var add netip.Addr
		if address := own.socket.Addr(); address.IsValid() && state.FamilyOf(address) == family {
			// An entry that this process did not write may name an earlier pod.
			if address != b.entered || !slices.Contains(entries, own) {
				add = address
			}
		}
		if len(remove) > 0 || add.IsValid() {
			failures = append(failures, b.update(ctx, family, remove, add))
		}
	}
	b.refusing = refusing
	return errors.Join(failures...)
}

// ownEntry returns the entry that this replica should have in a bootstrap slice,
// or the zero value for none.
func (b *Bootstrap) ownEntry(ctx context.Context, listed []entry) (entry, error) {
	if b.self.isAmong(listed) {
		b.lastListed = time.Now()
	}
	if time.Since(b.lastListed) < controllerGrace {
		return entry{}, nil
	}
	address, err := b.self.address(ctx)
	if !address.IsGlobalUnicast() {
		return entry{}, err
	}
	return entry{netip.AddrPortFrom(address, b.self.GRPC.Port()), b.self.Node}, nil
}

// isDead dials an entry, and records a failure in refusing. A replica that is only
// cut off from this one sees that it has been removed, and enters itself again.
func (b *Bootstrap) isDead(ctx context.Context, socket netip.AddrPort, refusing map[netip.AddrPort]time.Time) bool {
	dialer := net.Dialer{Timeout: dialTimeout}
	if conn, err := dialer.DialContext(ctx, "tcp", socket.String()); err == nil {
		_ = conn.Close()
		return false
	}
	refusing[socket] = cmp.Or(b.refusing[socket], time.Now())
	return time.Since(refusing[socket]) > deadAfter
}

var errOtherPorts = errors.New("it lists replicas with other ports, which must leave it first")

// update removes addresses from a bootstrap slice, and adds this replica if add is valid.
func (b *Bootstrap) update(ctx context.Context, family state.Family, remove []netip.Addr, add netip.Addr) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	namespace, name := b.sliceName(family).Split()
	var refusal error
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		before, err := b.client.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		slice := before.DeepCopy()
		slice.Endpoints = slices.DeleteFunc(slice.Endpoints, func(e discoveryv1.Endpoint) bool {
			address, _ := netip.ParseAddr(e.Addresses[0]) // the API requires one
			return address == add || slices.Contains(remove, address)
		})
		refusal = nil
		if add.IsValid() {
			// All endpoints of a slice share its ports.
			if len(slice.Endpoints) > 0 && !equality.Semantic.DeepEqual(slice.Ports, b.self.ports()) {
				refusal = errOtherPorts
			} else {
				slice.Ports, slice.Endpoints = b.self.ports(), append(slice.Endpoints, b.self.endpoint(namespace, add))
			}
		}
		if equality.Semantic.DeepEqual(before, slice) {
			return nil
		}
		if _, err = b.client.Update(ctx, slice, metav1.UpdateOptions{}); err == nil {
			b.log.Info("Updated a bootstrap slice", zap.String("slice", name),
				zap.Bool("entered", add.IsValid() && refusal == nil), zap.Stringers("removed", remove))
		}
		return err
	})
	if err = errors.Join(err, refusal); err != nil {
		return fmt.Errorf("updating EndpointSlice %s/%s: %w", namespace, name, err)
	}
	if add.IsValid() {
		b.entered = add
	}
	return nil
}
