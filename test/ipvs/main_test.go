//go:build integration && fullkernel

package ipvs

import (
	"fmt"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestMain(m *testing.M) { netns.Main(m) }

var clusterCIDR = "--cluster-cidr=" + lab.PodRange.String()

// stage is a node with a pod that calls and two that answer.
type stage struct {
	*harness.Cluster
	t            *testing.T
	node         *lab.Node
	caller, a, b *lab.Pod
}

func newStage(t *testing.T) *stage {
	s := &stage{Cluster: harness.Shared(t, harness.Options{Mode: proxy.IPVS, Source: harness.Manifests}), t: t}
	s.node = s.AddNode("node")
	s.caller, s.a, s.b = s.AddPod(s.node, "caller"), s.AddPod(s.node, "a"), s.AddPod(s.node, "b")
	return s
}

// start runs the agent, and waits until it serves what has been applied.
func (s *stage) start(flags ...string) *lab.Process {
	s.t.Helper()
	agent := s.StartProxy(s.node, append(flags, clusterCIDR)...)
	s.AwaitSync()
	return agent
}

func (s *stage) run(host *lab.Host, program string, args ...string) string {
	s.t.Helper()
	output, err := host.Run(program, args...)
	harness.Must(s.t, err)
	return strings.TrimSpace(output)
}

func (s *stage) connect(target lab.Target) *lab.Conn {
	s.t.Helper()
	conn, err := s.caller.Connect(target, lab.AnswerTimeout)
	harness.Must(s.t, err)
	s.t.Cleanup(func() { conn.Close() })
	return conn
}

func answeredBy(got lab.Result, want *lab.Pod) error {
	if got.Server != want.Name {
		return fmt.Errorf("%s, want %s", got, want.Name)
	}
	return nil
}

// inBothFamilies returns a check of a TCP port at each address.
func inBothFamilies(from *lab.Host, to lab.Addrs, port uint16, want harness.Want) (checks []harness.Check) {
	for _, addr := range to {
		checks = append(checks, harness.Check{From: from, To: lab.TCP.To(addr, port), Want: want})
	}
	return checks
}
