package demo

import (
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"text/template"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const (
	podsPerNode    = 2
	podPort        = 8080
	answerPatience = 10 * time.Second
)

var (
	nodeNames = []string{"node-a", "node-b", "node-c"}
	service   = netip.AddrPortFrom(lab.ServiceRange.Nth(80)[lab.IPv4], 80)

	//go:embed manifests.yaml.tmpl
	manifests string
)

// cluster is the demo's lab, with a replica and an agent on each node.
type cluster struct {
	nodes []*lab.Node
	pods  []*lab.Pod // those that the Service has

	manifestFile string
	replica      *proxy.ControlPlane
	agents       []*lab.Process
	inspect      pb.InspectClient
}

// startCluster returns once every node forwards the Service.
func startCluster(ctx context.Context, mode proxy.Mode) (_ *cluster, err error) {
	l, err := lab.New()
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, l.Close())
		}
	}()
	c := &cluster{manifestFile: filepath.Join(l.Dir, "manifests.yaml")}
	if err := c.addNodes(l); err != nil {
		return nil, err
	}
	if err := c.writeManifests(); err != nil {
		return nil, err
	}
	if err := c.startReplica(ctx, l); err != nil {
		return nil, err
	}
	for _, node := range c.nodes {
		agent, err := proxy.StartAgent(node, mode, []*proxy.ControlPlane{c.replica}, "--cluster-cidr="+lab.PodRange.String())
		if err != nil {
			return nil, err
		}
		c.agents = append(c.agents, agent)
	}
	_, err = c.awaitSync(ctx, make([]*pb.NodeStatus, len(c.nodes)))
	return c, err
}

func (c *cluster) addNodes(l *lab.Lab) error {
	for _, name := range nodeNames {
		node, err := l.AddNode(name)
		if err != nil {
			return err
		}
		c.nodes = append(c.nodes, node)
		for range podsPerNode {
			pod, err := node.AddPod(fmt.Sprint("web-", len(c.pods)+1), podPort)
			if err != nil {
				return err
			}
			c.pods = append(c.pods, pod)
		}
	}
	return nil
}

func (c *cluster) startReplica(ctx context.Context, l *lab.Lab) error {
	host, err := l.AddHost("control-plane")
	if err != nil {
		return err
	}
	if c.replica, err = proxy.StartControlPlane(host, "--manifests="+c.manifestFile, "--name="+host.Name); err != nil {
		return err
	}
	conn, err := grpc.NewClient(c.replica.Address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	if err != nil {
		return err
	}
	c.inspect = pb.NewInspectClient(conn)
	return c.replica.AwaitReady(ctx)
}

func (c *cluster) writeManifests() error {
	var text bytes.Buffer
	err := template.Must(template.New("manifests").Parse(manifests)).Execute(&text, struct {
		Nodes   []*lab.Node
		Pods    []*lab.Pod
		Service netip.AddrPort
		PodPort int
	}{c.nodes, c.pods, service, podPort})
	if err != nil {
		return err
	}
	draft := c.manifestFile + ".draft"
	if err := os.WriteFile(draft, text.Bytes(), 0o644); err != nil {
		return err
	}
	return os.Rename(draft, c.manifestFile)
}

// awaitSync waits until each node is in sync at a later revision than it was
// before, and returns their statuses in order.
func (c *cluster) awaitSync(ctx context.Context, before []*pb.NodeStatus) ([]*pb.NodeStatus, error) {
	statuses := make([]*pb.NodeStatus, len(c.nodes))
	for i, node := range c.nodes {
		err := c.agents[i].Await(ctx, func() error {
			fleet, err := c.inspect.ListNodes(ctx, &pb.ListNodesRequest{})
			if err != nil {
				return err
			}
			for _, status := range fleet.GetNodes() {
				if status.GetName() == node.Name {
					statuses[i] = status
				}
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
func (c *cluster) connect(times int) (map[string]int, error) {
	answered := map[string]int{}
	for i := range times {
		node := c.nodes[i%len(c.nodes)]
		result := node.Probe(lab.Target{Protocol: lab.TCP, Address: service}, answerPatience)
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
func (c *cluster) removePod(ctx context.Context, pod *lab.Pod) ([]delivery, error) {
	before, err := c.awaitSync(ctx, make([]*pb.NodeStatus, len(c.nodes)))
	if err != nil {
		return nil, err
	}
	c.pods = slices.DeleteFunc(slices.Clone(c.pods), func(other *lab.Pod) bool { return other == pod })
	edited := time.Now()
	if err := c.writeManifests(); err != nil {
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
func (c *cluster) outlast(ctx context.Context) error {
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
