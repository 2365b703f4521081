package controlplane

import (
	"context"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/membership"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// followScale keeps track of how many replicas are wanted, until ctx ends.
func (r *replica) followScale(ctx context.Context) {
	membership.FollowScale(ctx, r.api.Client.AppsV1(), state.Name(r.config.Service), r.peers.SetWanted)
}

// bootstrap lets agents find this replica while its pod has no IP, until ctx ends.
func (r *replica) bootstrap(ctx context.Context) {
	c, service := &r.config, state.Name(r.config.Service)
	self := membership.Self{
		GRPC: membership.Socket(c.Listener.Addr()), HTTPPort: membership.Socket(c.HTTPListener.Addr()).Port(),
		Pod: c.PodName, Node: c.NodeName, APIServer: r.apiAddress,
	}
	membership.NewBootstrap(self, service, r.store, r.api.Client.DiscoveryV1(), r.log).Run(ctx)
}
