// Package examine answers `switchyard check` and `switchyard diff` for one node, in a
// live agent and in a shadow alike. It only reads: it changes no rule and no setting,
// and makes the kernel load no module.
package examine

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nodeinfo"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// restFactor is how many times as long as a reading took the node rests before the next,
// however many people ask. So readings take at most a third of one core.
const restFactor = 2

// Options are the agent's settings. dataplane.Config describes them.
type Options struct {
	Mode   modes.Mode
	Shadow bool
	Node   nodeinfo.Settings

	MasqueradeAll, IgnoreExternalIPs, LocalhostNodePorts bool

	KubeProxy takeover.Addresses
	HostRoot  string
	Desired   *desired.State
	Stream    Stream
}

// Stream is what an examination needs of the agent's connection.
type Stream interface {
	// Stale reports whether no replica has vouched for the view of late.
	Stale() bool
	// Unreachable tries every replica, and returns the addresses of those that do not serve.
	Unreachable(context.Context) []string
}

// Examiner is safe for concurrent use.
type Examiner struct {
	Options
	// turn holds the time before which the next reading may not begin. Whoever takes it reads.
	turn chan time.Time
}

func New(options Options) *Examiner {
	e := &Examiner{options, make(chan time.Time, 1)}
	e.turn <- time.Time{}
	return e
}

// Examine answers a check or a diff. It returns nil for any other question.
func (e *Examiner) Examine(ctx context.Context, question *pb.Question) *pb.Examination {
	switch {
	case question.GetCheckHost():
		return survey.Examination(e.check(ctx)...)
	case question.GetDiffMaxLag() != nil:
		return survey.Examination(e.diff(ctx, question.GetDiffMaxLag().AsDuration())...)
	}
	return nil
}

// paced runs one reading of the kernel, in its turn.
func (e *Examiner) paced(ctx context.Context, read func() error) error {
	var notBefore time.Time
	select {
	case notBefore = <-e.turn:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { e.turn <- notBefore }()
	if !pause.For(ctx, time.Until(notBefore)) {
		return ctx.Err()
	}
	began := time.Now()
	err := read()
	notBefore = time.Now().Add(restFactor * time.Since(began))
	return err
}

func (e *Examiner) node(family state.Family, snapshot desired.Snapshot) (backend.Node, error) {
	return nodeinfo.NewSource(e.Node, zap.NewNop()).Describe(family, snapshot.Stack(state.Unnamed))
}
