package fleet

import (
	"context"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	rebalancePeriod = 3 * time.Second
	// maxShed is the most agents that are sent elsewhere in one period.
	maxShed = 300
	// maxShedPause is the pause reached when those sent elsewhere keep coming back.
	maxShedPause = 30 * time.Minute
)

// Rebalance keeps the fleet status fresh until ctx ends, and sends agents elsewhere
// while this replica has clearly more than its share.
func (p *Peers) Rebalance(ctx context.Context) {
	var (
		holdOff  time.Duration
		notYet   time.Time
		expected int // with this many streams or more, the last shedding did not work
	)
	for pause.For(ctx, rebalancePeriod) {
		if len(p.Others()) == 0 {
			continue
		}
		p.Refresh(ctx)
		own := p.fleet.Streams()
		excess := excess(own, p.Status().Replicas)
		if excess > 0 && expected > 0 && own >= expected {
			// The agents came back, so they know no other replica or cannot reach one.
			holdOff = min(2*holdOff+rebalancePeriod, maxShedPause)
			notYet = time.Now().Add(holdOff)
		} else if expected > 0 || excess == 0 {
			holdOff, notYet = 0, time.Time{}
		}
		if expected = 0; excess == 0 || time.Now().Before(notYet) {
			continue
		}
		excess = min(excess, maxShed)
		expected = own - excess/2
		for _, stream := range p.fleet.Connected() {
			if excess--; excess >= 0 {
				stream.Dismiss("this replica has more than its share of agents")
			}
		}
	}
}

// excess returns how many streams a replica has over the mean of those that
// serve, or 0 if that is within what chance explains.
func excess(own int, replicas []*pb.ReplicaStatus) int {
	total, serving := 0, 0
	for _, replica := range replicas {
		if replica.GetState() == pb.ReplicaState_REPLICA_STATE_SERVING {
			total, serving = total+int(replica.GetStreams()), serving+1
		}
	}
	if serving < 2 || own <= total/serving*11/10+5 {
		return 0
	}
	return own - total/serving
}
