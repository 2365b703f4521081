package controlplane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/events"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/guard"
	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	adoptPeriod  = time.Second
	adoptTimeout = 10 * time.Second
	// eventPeriod is the time within which replicas give the same news one Event.
	eventPeriod = 5 * time.Minute
)

// awaitHolds asks the other replicas for their holds, before this one serves a view without them.
func (r *replica) awaitHolds(ctx context.Context) {
	if r.config.EndpointGuard != GuardHold || len(r.peers.Others()) == 0 {
		return
	}
	for r.security.check() != nil && pause.For(ctx, 50*time.Millisecond) {
	}
	r.peers.Refresh(ctx)
	r.adoptHolds(ctx)
	r.publishBatch(true)
}

// shareHolds keeps adopting the other replicas' holds until ctx ends.
func (r *replica) shareHolds(ctx context.Context) {
	for pause.For(ctx, adoptPeriod) {
		if r.streams.CheckReady() == nil {
			r.adoptHolds(ctx)
		}
	}
}

// adoptHolds asks only the replicas whose holds differ from this one's. A stale one may hold what has ended.
func (r *replica) adoptHolds(ctx context.Context) {
	for _, peer := range r.peers.Reachable() {
		theirs := peer.GetGuard()
		if theirs.GetHoldCount() == 0 || peer.GetState() == pb.ReplicaState_REPLICA_STATE_STALE || theirs.GetDigest() == r.guard.Status(time.Now()).GetDigest() {
			continue
		}
		err := r.peers.Call(peer.GetAddress(), func(client pb.PeerClient) error {
			ctx, cancel := context.WithTimeout(ctx, adoptTimeout)
			defer cancel()
			stream, err := client.ListHolds(ctx, &pb.ListHoldsRequest{})
			for err == nil {
				var part *pb.ListHoldsResponse
				part, err = stream.Recv()
				r.guard.Adopt(part, time.Now())
			}
			return err
		})
		if !errors.Is(err, io.EOF) {
			r.log.Debug("Cannot get another replica's holds", zap.String("replica", peer.GetName()), zap.Error(err))
		}
	}
}

// enforcedHold returns what keeps a Service's published view from being as the API has it, or nil.
func (r *replica) enforcedHold(name state.Name) *pb.Hold {
	r.publishing.Lock()
	defer r.publishing.Unlock()
	_, slices := r.store.ServiceAndSlices(name)
	return r.guard.Holds(name, slices, time.Now()).Enforced()
}

// announce logs the end of a hold, and writes an Event for any other news.
func (r *replica) announce(notice guard.Notice) {
	hold := notice.Hold
	if hold != nil {
		r.history.RecordHold(hold, notice.Ended)
	} else {
		r.history.RecordOutage(notice.Outage)
	}
	event := events.Event{Warning: true, Action: "Guard", Occasion: fmt.Sprint(time.Now().Truncate(eventPeriod).Unix())}
	action := "so they stay in use for at most " + hold.GetTimeLeft().AsDuration().Round(time.Second).String()
	if event.Reason = "EndpointsHeld"; !hold.GetEnforced() {
		event.Reason, action = "EndpointsWouldBeHeld", "so --endpoint-guard=hold would have kept them in use"
	}
	switch {
	case notice.Ended:
		r.log.Info("A hold has ended", zap.String("subject", hold.GetSubject()), zap.Bool("enforced", hold.GetEnforced()))
		return
	case notice.Outage != nil:
		outage := notice.Outage
		own := state.Name(r.config.Service)
		event.Reason, event.About = "ManyServicesWithoutEndpoints", events.AboutService(cmp.Or(r.store.Service(own), &objects.Service{Name: own}))
		event.Note = fmt.Sprintf("%d of %d Services have lost all their endpoints together, among them %s.",
			outage.GetServices(), outage.GetOutOf(), strings.Join(outage.GetExamples(), ", "))
	case notice.Service != nil:
		event.About = events.AboutService(notice.Service)
		event.Note = fmt.Sprintf("Its last EndpointSlice has been deleted, with %d endpoint(s). It still has a selector, %s.", hold.GetEndpoints(), action)
	default:
		event.About = events.AboutNode(hold.GetSubject())
		event.Note = fmt.Sprintf("Its kubelet is lost, and %d endpoint(s) have been marked unready. Its agent still answers, %s.", hold.GetEndpoints(), action)
	}
	r.events.Record(event)
}

func (r *replica) registerGuardMetrics() {
	status := func() *pb.GuardStatus { return r.guard.Status(time.Now()) }
	metric.With(r.registry).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "switchyard_held_endpoints", Help: "Endpoints that the guard holds, or in the mode report would hold.",
		ConstLabels: prometheus.Labels{"mode": string(r.config.EndpointGuard)},
	}, func() float64 { return float64(status().GetEndpoints()) })
	metric.With(r.registry).GaugeFunc("switchyard_outage_services", "Services that have lost all their endpoints together; 0 unless they are many.",
		func() float64 { return float64(status().GetOutage().GetServices()) })
}
