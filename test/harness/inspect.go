package harness

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// callTimeout ends a call to a frozen replica, so that the test can try again.
const callTimeout = 20 * time.Second

// Inspector is a client of one replica's Inspect service, bound to one test.
type Inspector struct {
	pb.InspectClient
	// Conn is there for the replica's other services.
	Conn *grpc.ClientConn
	t    testing.TB
}

// Inspect returns a client, without TLS, of the replica at a gRPC address. It
// outlasts restarts of the replica.
func Inspect(t testing.TB, address string) *Inspector {
	t.Helper()
	eager := grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 2, MaxDelay: time.Second}, MinConnectTimeout: callTimeout}
	conn, err := grpc.NewClient("passthrough:///"+address,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(), grpc.WithConnectParams(eager))
	Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return &Inspector{InspectClient: pb.NewInspectClient(conn), Conn: conn, t: t}
}

// Nodes returns every page of ListNodes.
func (i *Inspector) Nodes() (nodes []*pb.NodeStatus, _ error) {
	ctx, cancel := context.WithTimeout(i.t.Context(), callTimeout)
	defer cancel()
	for token := ""; ; {
		page, err := i.ListNodes(ctx, &pb.ListNodesRequest{PageToken: token})
		if err != nil {
			return nil, err
		}
		if nodes, token = append(nodes, page.GetNodes()...), page.GetNextPageToken(); token == "" {
			return nodes, nil
		}
	}
}

// Node returns what ListNodes says of one node.
func (i *Inspector) Node(name string) (*pb.NodeStatus, error) {
	nodes, err := i.Nodes()
	if err != nil {
		return nil, err
	}
	at := slices.IndexFunc(nodes, func(node *pb.NodeStatus) bool { return node.GetName() == name })
	if at < 0 {
		return nil, fmt.Errorf("%s is not among the %d nodes listed", name, len(nodes))
	}
	return nodes[at], nil
}

// AwaitNode waits until a node's status satisfies holds, and returns that status.
func (i *Inspector) AwaitNode(name string, holds func(*pb.NodeStatus) bool) (status *pb.NodeStatus) {
	i.t.Helper()
	Eventually(i.t, func() (err error) {
		if status, err = i.Node(name); err == nil && !holds(status) {
			err = fmt.Errorf("the status is not as wanted: %v", status)
		}
		return err
	})
	return status
}

// AwaitState is [Inspector.AwaitNode] for a state.
func (i *Inspector) AwaitState(name string, state pb.NodeState) *pb.NodeStatus {
	i.t.Helper()
	return i.AwaitNode(name, func(status *pb.NodeStatus) bool { return status.GetState() == state })
}

// Metrics is a page of Prometheus metrics, which is fetched afresh for each reading.
type Metrics struct {
	host *lab.Host
	url  string
	t    testing.TB
}

// AgentMetrics returns the metrics of the proxy on a node.
func AgentMetrics(t testing.TB, node *lab.Node) Metrics {
	return Metrics{node.Host, fmt.Sprintf("http://127.0.0.1:%d/metrics", proxy.MetricsPort), t}
}

// ReplicaMetrics returns the metrics of a replica.
func ReplicaMetrics(t testing.TB, replica *proxy.ControlPlane) Metrics {
	return Metrics{replica.Host, replica.URL + "/metrics", t}
}

// Read returns the sum of the series with this name that have all the labels,
// each written NAME=VALUE. A histogram counts as its number of samples. It is
// an error if there is no such series.
func (m Metrics) Read(name string, labels ...string) (sum float64, _ error) {
	page, err := m.host.GetOK(m.t.Context(), m.url)
	if err != nil {
		return 0, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(page))
	if err != nil {
		return 0, fmt.Errorf("the metrics of %s: %w", m.host, err)
	}
	matching := slices.DeleteFunc(families[name].GetMetric(), func(series *dto.Metric) bool { return !hasLabels(series, labels) })
	if len(matching) == 0 {
		return 0, fmt.Errorf("%s has no series %s%v", m.host, name, labels)
	}
	for _, series := range matching {
		sum += series.GetCounter().GetValue() + series.GetGauge().GetValue() + series.GetUntyped().GetValue() +
			float64(series.GetHistogram().GetSampleCount())
	}
	return sum, nil
}

func hasLabels(series *dto.Metric, wanted []string) bool {
	return !slices.ContainsFunc(wanted, func(label string) bool {
		return !slices.ContainsFunc(series.GetLabel(), func(pair *dto.LabelPair) bool { return pair.GetName()+"="+pair.GetValue() == label })
	})
}

// Value is [Metrics.Read], but ends the test on an error.
func (m Metrics) Value(name string, labels ...string) float64 {
	m.t.Helper()
	value, err := m.Read(name, labels...)
	Must(m.t, err)
	return value
}

// AwaitAtLeast waits until [Metrics.Read] gives at least so much.
func (m Metrics) AwaitAtLeast(least float64, name string, labels ...string) {
	m.t.Helper()
	Eventually(m.t, func() error {
		value, err := m.Read(name, labels...)
		if err == nil && value < least {
			err = fmt.Errorf("%s%v on %s is %v, want at least %v", name, labels, m.host, value, least)
		}
		return err
	})
}
