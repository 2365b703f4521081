//go:build integration

package dashboard

import (
	"fmt"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

func nodeAt(name, address string) *corev1.Node {
	return &corev1.Node{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Node"}, ObjectMeta: metav1.ObjectMeta{Name: name},
		Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: address}}},
	}
}

func (b browser) search(keys string) {
	b.t.Helper()
	b.click("#search")
	b.press(keys)
}

func TestEnterOpensWhateverExplainResolves(t *testing.T) {
	c, b := newCluster(t, 400, append(manyServices(60), nodeAt("edge", "192.0.2.7"))...), newBrowser(t)
	for _, text := range []string{
		"checkout", c.checkout.Target(lab.IPv4).Address.Addr().String(), fmt.Sprint("192.0.2.7:", c.checkout.Spec.Ports[0].NodePort), "10.244.0.4",
	} {
		b.open(c.replicas[0].url)
		b.search(text + kb.Enter)
		await(b, "location.hash", "#/services/"+c.checkoutName())
		b.back()
		b.shows("#search-count", "0 nodes, 1 Service")
	}
	b.open(c.replicas[0].url)
	b.search("worker-0039")
	b.shows("#search-count", "10 nodes, 0 Services")
	await(b, `document.querySelector("#matches a").getBoundingClientRect().bottom < 300`, true)
	b.press("9" + kb.Enter)
	b.shows("#node-heading h1", nodeName(399)+"No agent")

	b.click("#to-services")
	b.shows("#services-total", "61")
	b.click("#services-next")
	await(b, `document.querySelectorAll("#service-list a").length`, 11)
	b.search("shop-07")
	b.shows("#service-list :is(a, .badge)", "default/shop-07", "16 of 16 ready")
}

func TestAServicesPageShowsItsChangesAndTheirArrival(t *testing.T) {
	c, b := newCluster(t, 4), newBrowser(t)
	c.startAgents(4)
	b.open(c.replicas[0].url + "/#/services/" + c.checkoutName())
	b.shows("#service-heading h1", c.checkoutName()+"3 endpoints in use")
	b.shows("#service-endpoints .badge", "used", "used", "used", "left out: not ready")
	b.shows("#service-history li", "No change is on record.")

	c.agent(1).Set(simulated.Condition{Stuck: true})
	c.change()
	b.shows("#service-history :is(.badge, a)", "3 of 4 nodes", nodeName(1))
	b.shows("#service-history .detail p:has(.code)", "10.244.0.1 ready → absent ", "10.244.0.4 not ready → ready ", "10.244.0.5 absent → not ready ")
	b.shows("#service-problems :is(.gist, a)", "behind, and not known to have this view", nodeName(1))
	c.agent(1).Set(simulated.Condition{})
	await(b, `/^4 nodes in \d+ s$/.test(document.querySelector("#service-history .badge").textContent)`, true)

	b.click(".brand")
	b.shows("#recent li:has(.badge) .gist", c.checkoutName()+" 3 endpoints changed")
	harness.Must(t, c.store.Delete(t.Context(), c.checkout))
	b.click("#recent li:has(.badge) a")
	b.shows("#service-heading p", "There is no such Service, or it is not proxied.")
	b.shows("#service-history li:first-child .gist", "was deleted")
}

func TestEveryVerdictIsInSightOnANarrowScreen(t *testing.T) {
	var names []string
	list, all := endpoints(1, 4), manyServices(3)
	for i := range list {
		names = append(names, fmt.Sprintf("ip-10-0-143-21%d.eu-central-1.compute.internal", i))
		all = append(all, nodeAt(names[i], fmt.Sprint("10.0.143.21", i)))
	}
	c, b := newCluster(t, 0, all...), newBrowser(t)
	for i := range list {
		c.agents[names[i]], list[i].Node = simulated.Start(t.Context(), simulated.Options{Node: names[i], Replicas: []string{c.replicas[i%2].address}}), names[i]
		t.Cleanup(c.agents[names[i]].Stop)
		harness.Must(t, simulated.Fleet{c.agents[names[i]]}.Await(t.Context(), simulated.Served))
	}
	time.Sleep(time.Second) // what a node last confirmed is dated with some slack
	c.agents[names[3]].Stop()
	list[2] = list[2].With(false, false, false)
	harness.Must(t, c.store.Apply(t.Context(), c.checkout.Slice("main", lab.IPv4, list...)))

	for _, page := range []struct{ name, path, loaded string }{
		{"fleet", "/", "#recent .badge"}, {"matches", "/?search=10", "#matches .badge"}, {"services", "/services", "#service-list .badge"},
		{"service", "/services/" + c.checkoutName(), "#service-problems .badge"}, {"node", "/nodes/" + names[3], "#view button"},
		{"explain", "/nodes/" + names[0] + "?explain=" + c.checkoutName(), "#explanation td .badge"},
		{"unconfirmed", "/nodes/" + names[3] + "?explain=" + c.checkoutName(), "#explanation td .badge"},
	} {
		b.do(chromedp.EmulateViewport(390, 800))
		b.open(c.replicas[0].url + "/#" + page.path)
		await(b, fmt.Sprintf("!!document.querySelector(%q)?.checkVisibility()", page.loaded), true)
		await(b, `[...document.querySelectorAll(".badge, .cause, button, input, html")]
			.filter(e => e.checkVisibility() && Math.max(e.getBoundingClientRect().right, e.scrollWidth) > 390).map(e => e.textContent.slice(0, 60))`, []string{})
		b.photographEachWay(page.name)
	}

	// The map's labels are recorded as they are drawn.
	b.do(chromedp.EmulateViewport(390, 800))
	b.open(c.replicas[0].url + "/#/services")
	evaluate[string](b, `window.labels = new Set(), CanvasRenderingContext2D.prototype.fillText = text => labels.add(text), location.hash = "/"`)
	b.do(chromedp.EmulateViewport(260, 800))
	await(b, `[...labels].filter(label => label.includes("…")).sort()`, []string{"ip-10-0-143-210…", "ip-10-0-143-211…", "ip-10-0-143-212…", "ip-10-0-143-213…"})
}
