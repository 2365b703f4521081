//go:build integration

package dashboard

import (
	"context"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

func TestMain(m *testing.M) { netns.Main(m) }

var fleetSize = flag.Int("nodes", 5000, "the size of the large fleet; at least 100")

func eventually(t testing.TB, try func() error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), harness.WaitTimeout())
	defer cancel()
	harness.Must(t, lab.Poll(ctx, func() error {
		err := try()
		if err != nil {
			time.Sleep(200 * time.Millisecond) // a try can make the replica list the whole fleet
		}
		return err
	}))
}

type replica struct {
	address, url string
	process      *os.Process
}

// lastPort can simply count, since nothing else listens in the sandbox.
var lastPort = 10000

func newReplica() *replica {
	lastPort += 2
	return &replica{address: fmt.Sprintf("127.0.0.1:%d", lastPort), url: fmt.Sprintf("http://127.0.0.1:%d", lastPort+1)}
}

func (r *replica) start(t testing.TB, flags ...string) {
	t.Helper()
	program, err := lab.FindSwitchyardProgram("switchyard-controlplane")
	harness.Must(t, err)
	var log strings.Builder
	cmd := exec.Command(program, append(flags, "--listen="+r.address, "--http-listen="+strings.TrimPrefix(r.url, "http://"))...)
	cmd.Stderr = &log
	harness.Must(t, cmd.Start())
	r.process = cmd.Process
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // the test may have done so
		_ = cmd.Wait()
		if t.Failed() {
			t.Logf("the log of %s ends:\n%s", r.address, log.String()[max(0, log.Len()-1500):])
		}
	})
	eventually(t, func() error { return r.get("/livez", nil) })
}

// command prepares a run of switchyard that finds no kubeconfig by itself.
func command(t testing.TB, args ...string) *exec.Cmd {
	program, err := lab.FindSwitchyardProgram("switchyard")
	harness.Must(t, err)
	cmd := exec.Command(program, args...)
	cmd.Env = []string{"HOME=/nonexistent"}
	return cmd
}

// cluster is two replicas that follow the same manifests.
type cluster struct {
	t        testing.TB
	store    *objects.Manifests
	replicas [2]*replica
	agents   map[string]*simulated.Agent
	checkout *objects.Service
	changes  int
}

var zones = []string{"eu-west-1a", "eu-west-1b", "eu-west-1c"}

func nodeName(n int) string { return fmt.Sprintf("worker-%05d", n) }

func endpoints(first, count int) (list []objects.Endpoint) {
	for n := first; n < first+count; n++ {
		high, low := byte(n>>8), byte(n)
		list = append(list, objects.Endpoint{IP: lab.Addrs{
			netip.AddrFrom4([4]byte{10, 244, high, low}), netip.AddrFrom16([16]byte{0: 0xfd, 14: high, 15: low}),
		}}.With(true, true, false))
	}
	return list
}

// newCluster has Nodes and Services, but no agents yet.
func newCluster(t testing.TB, nodes int, more ...objects.Object) *cluster {
	t.Helper()
	store, err := objects.NewManifests(filepath.Join(t.TempDir(), "manifests"))
	harness.Must(t, err)
	c := &cluster{
		t: t, store: store, replicas: [2]*replica{newReplica(), newReplica()},
		agents: map[string]*simulated.Agent{}, checkout: objects.NewService("checkout").Families(lab.IPv4).NodePort(),
	}
	var all []objects.Object
	for n := range nodes {
		all = append(all, &corev1.Node{
			TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
			ObjectMeta: metav1.ObjectMeta{Name: nodeName(n), Labels: map[string]string{corev1.LabelTopologyZone: zones[n%len(zones)]}},
		})
	}
	harness.Must(t, store.Apply(t.Context(), append(all, more...)...))
	c.change()
	for i := range c.replicas {
		c.startReplica(i)
	}
	return c
}

func (c *cluster) startReplica(i int) {
	c.t.Helper()
	r := c.replicas[i]
	r.start(c.t, "--insecure", "--manifests="+c.store.Dir, "--name="+replicaName(i), "--peers="+c.replicas[0].address+","+c.replicas[1].address)
	eventually(c.t, func() error { return r.get("/readyz", nil) })
}

func replicaName(i int) string { return fmt.Sprintf("controlplane-%d", i) }

// change replaces one endpoint of checkout, which concerns every node. Its last is never ready.
func (c *cluster) change() {
	c.t.Helper()
	c.changes++
	list := endpoints(c.changes, 4)
	list[3] = list[3].With(false, false, false)
	harness.Must(c.t, c.store.Apply(c.t.Context(), c.checkout.Backed(list...)...))
}

// startAgents starts those of the first nodes. Each knows only one replica: the
// first if its number is even.
func (c *cluster) startAgents(count int) {
	c.t.Helper()
	const batch = 500
	ctx, cancel := context.WithTimeout(c.t.Context(), lab.StartTimeout)
	defer cancel()
	for first := 0; first < count; first += batch {
		var fleet simulated.Fleet
		for n := first; n < min(first+batch, count); n++ {
			agent := simulated.Start(c.t.Context(), simulated.Options{
				Node: nodeName(n), Replicas: []string{c.replicas[n%2].address},
				Condition: simulated.Condition{SyncDuration: 2 * time.Millisecond},
			})
			c.agents[agent.Node()], fleet = agent, append(fleet, agent)
		}
		c.t.Cleanup(fleet.Stop)
		harness.Must(c.t, fleet.Await(ctx, simulated.Served))
	}
}

func (c *cluster) agent(n int) *simulated.Agent { return c.agents[nodeName(n)] }
