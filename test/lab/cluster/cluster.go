// Package cluster brings up a cluster in a lab: a store of objects, and the
// replicas that read it. The test harness, the benchmark and the demo all start
// here. Since the switchyard command links it for the demo, it must import
// neither testing nor the API server's package.
package cluster

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// Cluster is a lab with a store of objects. Closing its Lab ends all of it.
type Cluster struct {
	Lab   *lab.Lab
	Store objects.Store
}

// Source starts a cluster's store. It is [Manifests], or comes from apiserver.Source.
type Source func(context.Context, *lab.Lab) (objects.Store, error)

// Manifests keeps the objects in a folder, which needs no other program.
func Manifests(_ context.Context, l *lab.Lab) (objects.Store, error) {
	return objects.NewManifests(filepath.Join(l.Dir, "manifests"))
}

// Start returns a cluster that has no replicas and no nodes yet.
func Start(ctx context.Context, source Source) (*Cluster, error) {
	l, err := lab.New()
	if err != nil {
		return nil, err
	}
	store, err := source(ctx, l)
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return &Cluster{Lab: l, Store: store}, nil
}

// StartReplica starts a replica on a new host, and waits until it serves the store's objects.
func (c *Cluster) StartReplica(ctx context.Context, hostName string, flags ...string) (*proxy.ControlPlane, error) {
	host, err := c.Lab.AddHost(hostName)
	if err != nil {
		return nil, err
	}
	replica, err := proxy.StartControlPlane(host, append([]string{c.Store.SourceFlag()}, flags...)...)
	if err != nil {
		return nil, err
	}
	return replica, replica.AwaitReady(ctx)
}
