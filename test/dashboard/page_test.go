//go:build integration

package dashboard

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

func TestMarkupFromAnAgentStaysText(t *testing.T) {
	const markup = `"><img id="planted" src="x" onerror="window.planted = true"><script>window.planted = true</script>&amp;`
	c, b := newCluster(t, 1), newBrowser(t)
	agent := simulated.Start(t.Context(), simulated.Options{
		Node: nodeName(0), Replicas: []string{c.replicas[1].address},
		Condition: simulated.Condition{
			Error: markup, Differences: []string{markup},
			Faults: []*pb.ServiceFault{{Service: "default/other", Kind: pb.ServiceFault_KIND_ISOLATED, Cause: markup}},
		},
	})
	defer agent.Stop()
	const harmless = `window.planted === undefined && !document.querySelector("#planted, body script")`

	b.open(c.replicas[0].url)
	b.shows("#nodes td:last-child", markup+" (and 1 more)")
	b.shows("#causes a", markup, "default/other: "+markup)
	await(b, harmless, true)

	b.click("#nodes a")
	b.shows("#errors pre", markup, markup)
	b.click("#view button")
	b.shows("#explanation pre", markup)
	await(b, harmless, true)

	// Should the page ever try to, the browser must refuse.
	await(b, `(() => { try { document.createElement("p").innerHTML = "<b>"; return "parsed" } catch (e) { return e.name } })()`, "TypeError")
}

func TestNodePageShowsItsViewAndExplainsIt(t *testing.T) {
	c, b := newCluster(t, 2, manyServices(60)...), newBrowser(t)
	c.startAgents(2)
	b.open(c.replicas[0].url + "/#/nodes/" + nodeName(1))
	b.shows("#node-heading h1", nodeName(1)+"In sync")
	b.shows("#facts > :nth-child(-n+5) dd", zones[1], "–", "nftables", "simulated", replicaName(1))
	b.shows("#view tr:first-child code", "10.244.0.1:8080", "10.244.0.2:8080", "10.244.0.3:8080")
	c.change()
	b.shows("#view tr:first-child code", "10.244.0.2:8080", "10.244.0.3:8080", "10.244.0.4:8080")

	c.agent(1).Set(simulated.Condition{Error: writeError})
	b.shows("#errors pre", writeError)
	b.photograph("node")
	c.agent(1).Set(simulated.Condition{})
	b.shows("#errors pre")

	b.click("#view button")
	b.shows("#explanation > ul > li:nth-child(-n+2) .badge", "The kernel agrees", "used", "used", "used", "left out: not ready")
	b.photograph("explain")
	b.press(kb.Escape)

	b.click("#next")
	await(b, `document.querySelectorAll("#view button").length`, 2*11)
	b.do(chromedp.Reload())
	await(b, `document.querySelectorAll("#view button").length`, 2*11)
	b.click("#view-search")
	b.press("10.244.0.4:")
	b.shows("#view strong", c.checkoutName())
	b.shows("#view-search-count", "1 Service")

	t.Log("the address holds the search and the explanation")
	b.press(kb.Enter)
	explained := func() {
		t.Helper()
		b.shows("#explanation > ul > li:first-child .badge", "The kernel agrees")
		b.shows("#view strong", c.checkoutName())
	}
	explained()
	b.do(chromedp.Reload())
	explained()
	b.back()
	b.shows("#explain-title")
	await(b, `document.querySelector("#view-search").value`, "10.244.0.4:")

	b.open(c.replicas[0].url + "/#/nodes/nobody")
	b.shows("#node-heading p", "The fleet has no node of this name.")
}

func TestNothingLooksHealthyWithoutAServer(t *testing.T) {
	c, b := newCluster(t, 12), newBrowser(t)
	c.startAgents(12)
	healthy := func() {
		t.Helper()
		b.shows("#link", "Live")
		b.shows("#notice h2")
		b.shows("#verdict h1", "Every node is in sync")
		b.paints("in_sync")
	}
	lost := func() {
		t.Helper()
		b.shows("#notice h2", "This page has lost its server")
		b.shows("#link", "No connection")
		b.shows(".badge.in_sync, .tile.in_sync, h1 .in_sync")
	}
	own, other := c.replicas[0], c.replicas[1]
	b.open(own.url)
	healthy()
	b.photograph("small")

	t.Log("the other replica dies")
	harness.Must(t, other.process.Kill())
	b.shows("#replicas .badge", "Serving", "Unreachable")
	b.counts(6, 0, 0, 6, 0, 0)
	b.photograph("unreachable")
	c.startReplica(1)
	healthy()

	t.Log("the page's replica hangs")
	harness.Must(t, own.process.Signal(syscall.SIGSTOP))
	// Each click drops the request under way, and must not put the verdict off.
	clicker := evaluate[int](b, `setInterval(() => document.querySelector('#states [data-key="stale"]').click(), 1000)`)
	lost()
	evaluate[string](b, fmt.Sprintf(`clearInterval(%d), location.hash = "/"`, clicker))
	b.shows("#verdict h1", "The state of the fleet is unknown")
	b.paints("unknown")
	b.photograph("lost")
	harness.Must(t, own.process.Signal(syscall.SIGCONT))
	healthy()

	t.Log("it dies under a node's page")
	b.click("#nodes a")
	b.shows("#node-heading .badge", "In sync")
	harness.Must(t, own.process.Kill())
	lost()
	b.shows("#node-heading .badge", "Unknown")
}

func TestThePageAndTheCommandGiveOneVerdict(t *testing.T) {
	c, b := newCluster(t, 2), newBrowser(t)
	c.startAgents(2)
	c.agent(1).Set(simulated.Condition{Faults: []*pb.ServiceFault{{Service: c.checkoutName(), Kind: pb.ServiceFault_KIND_HEALTH_PORT, Cause: "address already in use"}}})
	const verdict, cause = "Needs attention: 1 of 2 nodes", "default/checkout has no health-check port: address already in use"
	b.open(c.replicas[0].url)
	b.shows("#verdict h1", verdict)
	b.shows("h1 .in_sync")
	b.shows("#nodes tr:first-child :is(.badge, .cause)", "In sync, with a fault", cause)
	b.counts(2, 0, 0, 0, 0, 0)
	printed, _ := command(t, "status", "--insecure", "--control-plane="+c.replicas[0].address).Output() // its exit status is 2
	if !strings.HasPrefix(string(printed), verdict+"\n") || !strings.Contains(string(printed), cause) {
		t.Errorf("the command says:\n%s", printed)
	}
}

func TestAMissingReplicaNeedsAttention(t *testing.T) {
	c, b := harness.New(t, harness.Options{Replicas: harness.NoReplicas}), newBrowser(t)
	labels := map[string]string{"app": "switchyard"}
	_, err := c.API.Client.AppsV1().Deployments("kube-system").Create(t.Context(), &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: "switchyard-controlplane"},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(2)), Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: corev1.PodTemplateSpec{
				ObjectMeta: metav1.ObjectMeta{Labels: labels},
				Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: "none"}}},
			},
		},
	}, metav1.CreateOptions{})
	harness.Must(t, err)
	r := newReplica()
	r.start(t, "--insecure", "--kubeconfig="+c.API.Kubeconfig, "--name="+replicaName(0))
	agent := simulated.Start(t.Context(), simulated.Options{Node: c.AddNode("node-a").Name, Replicas: []string{r.address}})
	defer agent.Stop()

	b.open(r.url)
	b.shows("#verdict h1", "Needs attention: 1 of 2 replicas")
	b.shows("#replicas .badge", "Serving", "Missing")
	b.shows("#replicas .code", "Deployment kube-system/switchyard-controlplane wants 2 replicas and has 1; look at its pods")
	b.photograph("missing")
}

func TestShortLagIsCalmUntilItLasts(t *testing.T) {
	c, b := newCluster(t, 1), newBrowser(t)
	c.startAgents(1)
	b.open(c.replicas[0].url)
	b.shows("#verdict h1", "Every node is in sync")
	// The page records what it says, so that a slow test cannot miss it.
	await(b, `(() => {
		const verdict = document.querySelector("#verdict");
		window.said = new Set();
		new MutationObserver(() => said.add(verdict.firstChild.textContent)).observe(verdict, {subtree: true, childList: true});
		return true;
	})()`, true)
	// A busy machine may skip the calm seconds, and so gets more than one try.
	eventually(t, func() error {
		c.agent(0).Set(simulated.Condition{Stuck: true})
		c.change()
		b.shows("#verdict h1", "Needs attention: 1 of 1 node")
		b.shows("#nodes .badge", "Behind")
		c.agent(0).Set(simulated.Condition{})
		b.shows("#verdict h1", "Every node is in sync")
		if said := evaluate[[]string](b, `[...said]`); !slices.Contains(said, "Every node is keeping up") {
			return fmt.Errorf("the page said only %q", said)
		}
		return nil
	})
}

func TestPageWithoutCredentialsSaysWhatToRun(t *testing.T) {
	// The refusal needs no API server, and nothing listens at this one's address.
	r, b := newReplica(), newBrowser(t)
	r.start(t, "--master="+newReplica().url)
	b.open(r.url)
	b.shows("#link", "Not signed in")
	b.shows("#notice pre", "switchyard dashboard")
	b.shows("main")
	b.photograph("refused")
}
