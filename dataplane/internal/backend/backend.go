// Package backend is the contract between the agent's loop and the three ways
// of programming a kernel, with the few pure pieces that they share. It never
// touches the kernel itself.
package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Backend forwards Services in one IP family. Whoever uses it holds its Lock,
// except for Audit and Inspect, which take that themselves. The other family's
// Backend runs beside it.
//
// A Backend tracks two things: what the kernel should hold, and what it is
// believed to hold. Stage changes the first, ReadBack the second, and Commit
// writes the difference. The loop starts with Stage of every Service, then
// ReadBack with Repair, then Commit, so a restart rewrites only what differs.
//
// Each implementation's package also has a constructor, which names anything
// that the host lacks before anything is touched, and a function Remove, which
// deletes what the mode owns in one family and succeeds if there is nothing.
type Backend interface {
	// Stage records changes without touching the kernel, at a cost that depends
	// only on the Services in them. Each Service appears at most once. A frontend
	// may pass from one Service to another within a call, in any order. When node
	// differs from that of the last call, changes also lists every Service that
	// Node.Affects, and for a NodePortBinder every Service with a NodePort.
	Stage(node Node, changes []Change)

	// Commit writes what differs. It is also called once every sync period with
	// nothing staged, for work that waits on time, and must then be cheap.
	//
	// After an error, whatever was not written stays staged, and the Backend
	// works out for itself what the kernel holds, so calling again is always
	// safe. If only particular Services are at fault the error is a Refusal; the
	// caller stages something else for those and calls again for the rest.
	Commit(ctx context.Context) error

	// ReadBack reads everything of ours from the kernel, and returns how that
	// differs from what is staged. It writes nothing.
	ReadBack(ctx context.Context, intent Intent) ([]Difference, error)

	// Audit reads everything of ours while changes go on, and returns ErrDrift if a ReadBack
	// is needed. It holds the lock only for moments, and does not take our own writes for
	// drift. It may miss drift in an object that changes meanwhile.
	Audit(ctx context.Context, lock Lock) error

	// Inspect compares one Service's objects, and those that it depends on, with what is
	// staged. It holds the lock as Audit does, and has no effect on later calls. One
	// Inspect and one Audit may run at the same time.
	Inspect(ctx context.Context, lock Lock, service *state.Service) ([]Difference, error)

	// Intact reports false if our objects were flushed. It is called twice a second,
	// and costs next to nothing at any size. Before the first Commit it reports
	// whether an earlier run's objects are there.
	Intact(ctx context.Context) (bool, error)

	// Close releases sockets. It leaves the kernel as it is.
	Close() error
}

// ErrDrift ends an Audit. It repairs nothing itself, because only a write that
// knows of all the drift can remove stray objects in a safe order.
var ErrDrift = errors.New("the kernel is not as it is believed to be")

// NodePortBinder is a Backend that has objects for each NodePort on each of the host's
// addresses. It also binds addresses, and must give one up when another link gains it.
type NodePortBinder interface {
	// AddressesChanged has the next Commit read the host's addresses again.
	AddressesChanged()
}

// Settings hold for the life of a Backend.
type Settings struct {
	Family state.Family
	// MasqueradeMark is the one bit of the packet mark that asks for SNAT.
	MasqueradeMark uint32
	// MasqueradeAll adds SNAT to all ClusterIP traffic.
	MasqueradeAll bool
	Log           *zap.Logger
	// Metrics adds the label ip_family to all that is registered with it.
	Metrics prometheus.Registerer
}

// Change replaces a Service. Old is what was last staged under its name, and
// nil for a new Service. New is nil for one that is gone. They are never both nil.
type Change struct {
	Old, New *state.Service
}

func (c Change) Name() state.Name { return cmp.Or(c.New, c.Old).Name }

// Intent says what a ReadBack is for.
type Intent bool

const (
	// Compare only compares, and has no effect on later calls.
	Compare Intent = false
	// Repair also records what was read, so the next Commit repairs the differences.
	Repair Intent = true
)

// Difference is one kernel object that is not as it should be.
type Difference struct {
	// Service is the one affected. It is empty for an object that all Services
	// depend on, and for an orphan.
	Service state.Name
	// Object describes it in its own tool's words, such as "nat chain SWY-SERVICES".
	Object string
	Drift  Drift
}

func (d Difference) String() string { return d.Object + " is " + d.Drift.String() }

// Drift is the way in which an object differs.
type Drift uint8

// An object can be absent, have the wrong contents, or exist though nothing needs it.
const (
	Missing Drift = iota
	Altered
	Orphan
)

func (d Drift) String() string { return [...]string{"missing", "altered", "stray"}[d] }

// Refusal is the error of a Commit that failed only because of these Services.
type Refusal map[state.Name]error

func (r Refusal) Error() string { return fmt.Sprintf("the kernel refused %d Services", len(r)) }
