package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"slices"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/cluster"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const (
	ownNamespace = "kube-system"
	// mostChurned keeps this process small, so that its garbage collections delay no probe.
	mostChurned = 2000
)

// testbed is a cluster whose API server holds one workload.
type testbed struct {
	*cluster.Cluster
	plan
	stage
	api     *apiserver.Server
	builder *builder
	random  *rand.Rand
	// churnable are the slices that background changes go to.
	churnable []*discoveryv1.EndpointSlice
	// sole are the slices that pods are deleted from.
	sole    []*discoveryv1.EndpointSlice
	flipped map[*discoveryv1.EndpointSlice]bool
	// toggles make each kind of change, and ownToggles those of the stage.
	toggles, ownToggles []*toggle
	tokens              []string // of the simulated agents so far
	kept                []*trial // those whose nodes wait to have first packets timed
}

func newTestbed(ctx context.Context, p plan, s stage) (_ *testbed, err error) {
	c := &testbed{
		plan: p, stage: s, flipped: map[*discoveryv1.EndpointSlice]bool{},
		random: rand.New(rand.NewPCG(p.seed, 0)), builder: &builder{random: rand.New(rand.NewPCG(p.seed, 1))},
	}
	if c.Cluster, err = cluster.Start(ctx, s.startAPIServer); err != nil {
		return nil, err
	}
	c.api = c.Store.(*apiserver.Server)
	all := s.workload.build(c.builder)
	c.sole = soleSlices(slicesIn(all))
	c.sole = slices.Clone(c.sole[:min(len(c.sole), 2*mostChurned)])
	c.churnable = slices.DeleteFunc(slicesIn(all), lacksEndpoints)
	c.random.Shuffle(len(c.churnable), func(i, j int) { c.churnable[i], c.churnable[j] = c.churnable[j], c.churnable[i] })
	c.churnable = slices.Clone(c.churnable[:min(len(c.churnable), mostChurned)])
	c.toggles, c.ownToggles = c.builder.toggles("kind", kinds), c.builder.toggles("own-kind", s.kinds)
	for _, t := range slices.Concat(c.toggles, c.ownToggles) {
		all = append(all, t.initial()...)
	}
	if err := c.api.Create(ctx, append(all, c.builder.still...)...); err != nil {
		return nil, errors.Join(err, c.Lab.Close())
	}
	return c, nil
}

func (s stage) startAPIServer(ctx context.Context, l *lab.Lab) (objects.Store, error) {
	host, err := l.AddHost("api-server")
	if err != nil {
		return nil, err
	}
	// In a real cluster the API server would have cores of its own to collect garbage on.
	host.Env = []string{"GOGC=400", "GOMEMLIMIT=8GiB"}
	return apiserver.Start(ctx, host, append([]string{"--service-node-port-range=" + nodePortRange}, s.apiFlags...)...)
}

// removeHosts leaves only the API server and the nodes that are kept.
func (c *testbed) removeHosts() (err error) {
	for _, host := range c.Lab.Hosts() {
		if host != c.api.Host && !slices.ContainsFunc(c.kept, func(t *trial) bool { return t.node.Host == host }) {
			err = errors.Join(err, host.Remove())
		}
	}
	return err
}

// collectGarbage has the API server and this process do now what would otherwise
// take both cores from whatever is timed next. What is being measured is left alone.
func (c *testbed) collectGarbage(ctx context.Context) error {
	runtime.GC()
	return c.api.Client.Discovery().RESTClient().Get().AbsPath("/debug/pprof/heap").Param("gc", "1").Do(ctx).Error()
}

// profileAddress is on the replica's own loopback.
const profileAddress = "127.0.0.1:6060"

// startSecureReplica starts a replica as it is deployed, with TLS and tokens, and returns its CA.
func (c *testbed) startSecureReplica(ctx context.Context) (_ *proxy.ControlPlane, bundle []byte, _ error) {
	replica, err := c.StartReplica(ctx, "replica", "--insecure=false", "--profile-listen="+profileAddress)
	if err != nil {
		return nil, nil, err
	}
	published, err := c.api.Client.CoreV1().ConfigMaps(ownNamespace).Get(ctx, "switchyard"+trust.CASuffix, metav1.GetOptions{})
	return replica, []byte(published.Data[trust.CAKey]), err
}

func (c *testbed) agentToken(ctx context.Context, node string) (string, error) {
	return c.api.Token(ctx, apiserver.TokenRequest{Namespace: ownNamespace, Account: "switchyard-agent", Audience: trust.Audience, Node: node})
}

// slicesIn returns the slices among some objects.
func slicesIn(all []objects.Object) (found []*discoveryv1.EndpointSlice) {
	for _, o := range all {
		if slice, ok := o.(*discoveryv1.EndpointSlice); ok {
			found = append(found, slice)
		}
	}
	return found
}
