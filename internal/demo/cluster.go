package demo

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/cluster"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const podsPerNode = 2

var (
	nodeNames = []string{"node-a", "node-b", "node-c"}
	service   = netip.AddrPortFrom(lab.ServiceRange.Nth(80)[lab.IPv4], objects.ServicePort)
)

// webCluster is a cluster with one replica, an agent on each node, and the Service web.
type webCluster struct {
	*cluster.Cluster
	nodes []*lab.Node
	pods  []*lab.Pod // those that the Service has

	replica *proxy.ControlPlane
	agents  []*lab.Process
	inspect pb.InspectClient
}

// startCluster returns once every node forwards the Service.
func startCluster(ctx context.Context, mode proxy.Mode) (_ *webCluster, err error) {
	c := &webCluster{}
	if c.Cluster, err = cluster.Start(ctx, cluster.Manifests); err != nil {
		return nil, err
	}
	if err := c.populate(ctx, mode); err != nil {
		return nil, errors.Join(err, c.Lab.Close())
	}
	return c, nil
}

func (c *webCluster) populate(ctx context.Context, mode proxy.Mode) (err error) {
	for _, name := range nodeNames {
		if err := c.addNode(ctx, name); err != nil {
			return err
		}
	}
	if err := c.applyService(ctx); err != nil {
		return err
	}
	if c.replica, err = c.StartReplica(ctx, "control-plane", "--name=control-plane"); err != nil {
		return err
	}
	conn, err := grpc.NewClient(c.replica.Address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	if err != nil {
		return err
	}
	c.inspect = pb.NewInspectClient(conn)
	for _, node := range c.nodes {
		agent, err := proxy.StartAgent(node, mode, []*proxy.ControlPlane{c.replica}, "--cluster-cidr="+lab.PodRange.String())
		if err != nil {
			return err
		}
		c.agents = append(c.agents, agent)
	}
	_, err = c.awaitSync(ctx, make([]*pb.NodeStatus, len(c.nodes)))
	return err
}

func (c *webCluster) addNode(ctx context.Context, name string) error {
	node, err := c.Lab.AddNode(name)
	if err != nil {
		return err
	}
	c.nodes = append(c.nodes, node)
	for range podsPerNode {
		pod, err := node.AddPod(fmt.Sprint("web-", len(c.pods)+1), objects.PodPort)
		if err != nil {
			return err
		}
		c.pods = append(c.pods, pod)
	}
	return c.Store.Apply(ctx, objects.Node(node, ""))
}

// applyService writes the Service, with the cluster's pods as its endpoints.
func (c *webCluster) applyService(ctx context.Context) error {
	web := objects.NewService("web").Families(lab.IPv4)
	web.Spec.ClusterIP = service.Addr().String()
	web.Spec.ClusterIPs = []string{web.Spec.ClusterIP}
	web.Spec.Ports[0].Name = "http"
	return c.Store.Apply(ctx, web.BackedBy(c.pods...)...)
}

// awaitSync waits until each node is in sync at a later revision than it was
// before, and returns their statuses in order.
func (c *webCluster) awaitSync(ctx context.Context, before []*pb.NodeStatus) ([]*pb.NodeStatus, error) {
	statuses := make([]*pb.NodeStatus, len(c.nodes))
	for i, node := range c.nodes {
		err := c.agents[i].Await(ctx, func() error {
			fleet, err := c.inspect.ListNodes(ctx, &pb.ListNodesRequest{Name: node.Name})
			if err != nil {
				return err
			}
			if found := fleet.GetNodes(); len(found) > 0 {
				statuses[i] = found[0]
			}
			if statuses[i].GetState() != pb.NodeState_NODE_STATE_IN_SYNC || statuses[i].GetAppliedRevision() <= before[i].GetAppliedRevision() {
				return fmt.Errorf("it is not in sync: %v", statuses[i])
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return statuses, nil
}

// connect dials the Service from each node in turn, and counts the answers by pod.
func (c *webCluster) connect(times int) (map[string]int, error) {
	answered := map[string]int{}
	for i := range times {
		node := c.nodes[i%len(c.nodes)]
		result := node.Probe(lab.Target{Protocol: lab.TCP, Address: service}, lab.AnswerTimeout)
		if result.Err != nil {
			return nil, result.Err
		}
		answered[result.Server]++
	}
	return answered, nil
}

// delivery is what a change cost one node.
type delivery struct {
	node  string
	bytes uint64
	took  time.Duration
}

// removePod takes a pod out of the manifests and, once no node sends it
// connections, out of the lab.
func (c *webCluster) removePod(ctx context.Context, pod *lab.Pod) ([]delivery, error) {
	before, err := c.awaitSync(ctx, make([]*pb.NodeStatus, len(c.nodes)))
	if err != nil {
		return nil, err
	}
	c.pods = slices.DeleteFunc(slices.Clone(c.pods), func(other *lab.Pod) bool { return other == pod })
	edited := time.Now()
	if err := c.applyService(ctx); err != nil {
		return nil, err
	}
	after, err := c.awaitSync(ctx, before)
	if err != nil {
		return nil, err
	}
	var deliveries []delivery
	for i, status := range after {
		deliveries = append(deliveries, delivery{
			node: status.GetName(), bytes: status.GetSentBytes() - before[i].GetSentBytes(), took: status.GetLastSync().AsTime().Sub(edited),
		})
	}
	return deliveries, pod.Remove()
}

// outlast waits for ctx to end, and fails if one of the programs ends first.
func (c *webCluster) outlast(ctx context.Context) error {
	processes := append(slices.Clone(c.agents), c.replica.Process)
	ended := make(chan error, len(processes))
	for _, process := range processes {
		go func() {
			_ = process.Wait(ctx) // its log says more
			ended <- fmt.Errorf("%s has ended; its log ends:\n%s", process, process.LogTail(10))
		}()
	}
	return <-ended
}
