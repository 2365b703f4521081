//go:build integration

package fleet

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const startupTaint = "example.com/no-rules-yet"

// addTaintedNode gives the node the startup taint twice, among others. It also starts the only replica.
func (i *install) addTaintedNode() *lab.Node {
	i.ControlPlanes = []*proxy.ControlPlane{i.startReplica(i.AddHost("replica"), "", "--startup-taint="+startupTaint)}
	node := i.AddNode("node-a")
	object := objects.Node(node, "")
	object.Spec.Taints = []corev1.Taint{
		{Key: startupTaint, Effect: corev1.TaintEffectNoSchedule}, {Key: "gpu", Effect: corev1.TaintEffectNoSchedule},
		{Key: startupTaint, Effect: corev1.TaintEffectNoExecute}, {Key: startupTaint + "-either", Effect: corev1.TaintEffectNoSchedule},
	}
	i.Apply(object)
	return node
}

func (i install) checkTaints(node *lab.Node, tainted bool) error {
	want := []string{"gpu", startupTaint + "-either"}
	if tainted {
		want = []string{startupTaint, "gpu", startupTaint, startupTaint + "-either"}
	}
	object, err := i.API.Client.CoreV1().Nodes().Get(i.t.Context(), node.Name, metav1.GetOptions{})
	var keys []string
	for _, taint := range object.Spec.Taints {
		keys = append(keys, taint.Key)
	}
	if err == nil && !slices.Equal(keys, want) {
		err = fmt.Errorf("the Node has the taints %q, want %q", keys, want)
	}
	return err
}

// expectTaints gives the replica ten of its looks in which to do wrong.
func (i install) expectTaints(node *lab.Node, tainted bool) {
	i.t.Helper()
	time.Sleep(time.Second)
	harness.Must(i.t, i.checkTaints(node, tainted))
}

func TestTheStartupTaintGoesOnlyOnceTheRulesAreInTheKernel(t *testing.T) {
	i, web := newInstall(t, may("", "nodes", "patch")), objects.NewService("web")
	node := i.addTaintedNode()
	client, server := i.AddPod(node, "client"), i.AddPod(node, "server")
	i.Apply(web.BackedBy(server)...)
	fleet := harness.Inspect(t, i.ControlPlanes[0].Address)

	shadow := i.shadow(node, 0)
	i.expectTaints(node, true)
	harness.Must(t, shadow.Stop())

	// The agent writes no Service until it has a view.
	harness.Must(t, i.ControlPlanes[0].Freeze())
	agent := i.StartProxyAs(harness.Switchyard, proxy.IPTablesNFT, node)
	harness.Must(t, errors.Join(node.IPTables().RefuseRestore("SWY-"), i.ControlPlanes[0].Thaw()))
	fleet.AwaitState(node.Name, pb.NodeState_NODE_STATE_FAILING)
	i.expectTaints(node, true)

	harness.Must(t, node.IPTables().Heal())
	harness.Eventually(t, func() error { return i.checkTaints(node, false) })
	for _, family := range lab.Families {
		harness.Must(t, harness.Check{From: client.Host, To: web.Target(family), Want: harness.Reaches(server)}.Try())
	}

	harness.Must(t, agent.Kill())
	fleet.AwaitState(node.Name, pb.NodeState_NODE_STATE_DISCONNECTED)
	i.expectTaints(node, false)
}

func TestAReplicaThatMayNotPatchNodesSaysSo(t *testing.T) {
	i := newInstall(t)
	node := i.addTaintedNode()
	i.StartProxy(node)
	harness.Eventually(t, func() error {
		if log := i.ControlPlanes[0].Log(); !strings.Contains(log, "Cannot remove the startup taint") || !strings.Contains(log, "cannot patch") {
			return fmt.Errorf("the replica has logged:\n%s", log)
		}
		return nil
	})
	i.expectTaints(node, true)
}
