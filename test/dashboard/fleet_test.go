//go:build integration

package dashboard

import (
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/chromedp/cdproto/performance"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

// The nodes in trouble, by number. The fleet's last two have no agent.
var (
	isolating    = 30
	failing      = []int{12, 15, 33, 40, 77}
	stale        = []int{21, 52, 53}
	disconnected = []int{6, 61, 62, 64}
	behind       = []int{3, 9, 18, 22, 44, 47, 90}
)

const writeError = "writing the table: no buffer space available"

// newTroubledFleet has nodes in every state, on both replicas.
func newTroubledFleet(t testing.TB) *cluster {
	t.Helper()
	c := newCluster(t, *fleetSize, manyServices(40)...)
	c.startAgents(*fleetSize - 2)
	set := func(condition simulated.Condition, nodes ...int) {
		for _, n := range nodes {
			c.agent(n).Set(condition)
		}
	}
	set(simulated.Condition{Silent: true}, stale...)
	set(simulated.Condition{Stuck: true}, behind...)
	set(simulated.Condition{Error: writeError, Unhealthy: true}, failing...)
	set(simulated.Condition{Faults: []*pb.ServiceFault{
		{Service: c.checkoutName(), Kind: pb.ServiceFault_KIND_ISOLATED, Cause: "the kernel refused its rules"},
	}}, isolating)
	for _, n := range disconnected {
		c.agent(n).Stop()
	}
	c.change()
	return c
}

func (c *cluster) checkoutName() string { return c.checkout.Namespace + "/" + c.checkout.Name }

// grouped writes a number as the page does.
func grouped(n int) string {
	if n < 1000 {
		return strconv.Itoa(n)
	}
	return fmt.Sprintf("%s,%03d", grouped(n/1000), n%1000)
}

// counts waits for the numbers of nodes in sync, behind, failing, stale, disconnected and with no agent.
func (b browser) counts(counts ...int) {
	b.t.Helper()
	var texts []string
	for _, n := range counts {
		texts = append(texts, grouped(n))
	}
	b.shows("#states strong", texts...)
}

func TestLargeFleet(t *testing.T) {
	c, b, size := newTroubledFleet(t), newBrowser(t), *fleetSize
	noAgent := []int{size - 2, size - 1}
	worst := []struct {
		label string
		nodes []int
	}{{"Failing", append([]int{isolating}, failing...)}, {"Stale", stale}, {"Disconnected", disconnected}, {"No agent", noAgent}, {"Behind", behind}}
	const troubled = 22
	allStates := []string{"in_sync", "behind", "failing", "stale", "disconnected", "no_agent"}

	for i, replica := range c.replicas {
		t.Run("every state shows from "+replicaName(i), func(t *testing.T) {
			b := b.in(t)
			b.open(replica.url)
			b.counts(size-troubled, 7, 6, 3, 4, 2)
			b.shows("#verdict h1", fmt.Sprintf("Needs attention: 22 of %d nodes", size))
			var labels, rows []string
			for _, group := range worst {
				for _, n := range group.nodes {
					labels, rows = append(labels, group.label), append(rows, nodeName(n)+group.label)
				}
			}
			b.shows("#nodes .badge", append(labels, "In sync", "In sync", "In sync")...)
			slices.Sort(rows)
			await(b, `[...document.querySelector("#nodes").rows].slice(0, 22).map(r => r.cells[0].textContent + r.cells[1].textContent).sort()`, rows)
			b.shows("#map h3", zones...)
			b.paints(allStates...)
			b.shows("#replicas .badge", "Serving", "Serving")
			b.shows("#causes a", writeError, c.checkoutName()+": the kernel refused its rules")
			await(b, `document.querySelector("#latency .median") !== null`, true)
		})
	}

	t.Run("the map follows the colour scheme", func(t *testing.T) {
		b := b.in(t)
		b.open(c.replicas[0].url)
		if *screenshots != "" {
			for range 8 { // some history for the chart
				c.change()
				time.Sleep(5 * time.Second)
			}
			b.counts(size-troubled, 7, 6, 3, 4, 2)
		}
		for _, scheme := range []string{"dark", "light"} {
			b.prefer(scheme)
			b.paints(allStates...)
			b.photograph("fleet-" + scheme)
		}
	})

	t.Run("search and filters narrow the list and the map", func(t *testing.T) {
		b := b.in(t)
		b.open(c.replicas[0].url)
		b.click(`#states [data-key="stale"]`)
		b.shows("#nodes a", nodeName(21), nodeName(52), nodeName(53))
		b.paints("stale")
		b.click("#shown a")
		b.shows("#shown", "25 of "+grouped(size))
		b.click("#more")
		b.shows("#shown", "100 of "+grouped(size))
		b.press("/CHECKOUT")
		b.shows("#nodes a", nodeName(isolating))
		b.paints("failing")
		b.photograph("search")
		b.press("?")
		b.shows("#nodes td", "No node matches.")
	})

	t.Run("each node that is lost has its cause", func(t *testing.T) {
		b := b.in(t)
		b.open(c.replicas[0].url + "/#/?state=stale&state=disconnected&state=no_agent")
		await(b, `[...new Set([...document.querySelectorAll("#nodes .cause")].map(e => e.textContent.split(";")[0]))]`,
			[]string{"its agent is frozen or cut off", "its agent's stream has ended", "no replica knows of an agent"})
	})

	t.Run("Back leads to the same row", func(t *testing.T) {
		b := b.in(t)
		b.open(c.replicas[0].url)
		b.click("#more")
		b.shows("#shown", "100 of "+grouped(size))
		const row = "#nodes tr:nth-child(71) a"
		name := evaluate[string](b, fmt.Sprintf(`document.querySelector(%q).textContent`, row))
		b.click(row)
		b.shows("#node-heading h1", name+"In sync")
		b.back()
		b.shows(":focus", name)
		await(b, `(box => box.top > 0 && box.bottom < innerHeight)(document.activeElement.getBoundingClientRect())`, true)
	})

	t.Run("the keyboard alone leads from the map to a node", func(t *testing.T) {
		b := b.in(t)
		b.open(c.replicas[0].url)
		b.counts(size-troubled, 7, 6, 3, 4, 2)
		// Past the name, the Services, the search, six states and the order.
		b.press("\t\t\t\t\t\t\t\t\t\t\t")
		b.shows("#tip > :not(.quiet)", nodeName(12), "Failing")
		b.press(kb.PageDown + kb.ArrowRight)
		b.shows("#tip > :not(.quiet)", nodeName(52), "Stale")
		b.photograph("keyboard")
		b.press(kb.Home + kb.Enter)
		b.shows("#node-heading h1", nodeName(40)+"Failing")
		b.shows("#errors pre", writeError)
	})

	t.Run("a recovery shows without a reload, and the focus stays on its node", func(t *testing.T) {
		b := b.in(t)
		b.open(c.replicas[0].url)
		b.do(chromedp.Focus(chromedp.CSS(fmt.Sprintf(`#nodes [data-key=%q]`, nodeName(52)))))
		for _, n := range failing {
			c.agent(n).Set(simulated.Condition{})
		}
		b.counts(size-troubled+5, 7, 1, 3, 4, 2)
		b.shows(":focus", nodeName(52))
	})
}

// BenchmarkRepaint gives the processor time of the browser's main thread for an
// update that changes every mark on the map. A filter does that as well as a
// change in flight would, and needs no agents.
func BenchmarkRepaint(t *testing.B) {
	c, b := newCluster(t, *fleetSize), newBrowser(t)
	b.open(c.replicas[0].url)
	b.counts(0, 0, 0, 0, 0, *fleetSize)
	_, err := chromedp.Call(b.ctx, performance.Enable, performance.EnableParams{TimeDomain: "threadTicks"})
	harness.Must(t, err)
	for t.Loop() {
		evaluate[string](b, `location.hash = "/?state=failing"`)
		b.shows("#nodes a")
		evaluate[string](b, `location.hash = "/"`)
		b.shows("#shown", "25 of "+grouped(*fleetSize))
	}
	result, err := chromedp.Call(b.ctx, performance.GetMetrics, struct{}{})
	harness.Must(t, err)
	at := slices.IndexFunc(result.Metrics, func(m *performance.Metric) bool { return m.Name == "TaskDuration" })
	t.ReportMetric(0, "ns/op")
	t.ReportMetric(1000*result.Metrics[at].Value/float64(2*t.N), "ms/repaint")
	const answers = `performance.getEntriesByType("resource").filter(e => e.name.includes("/overview?") && e.encodedBodySize)`
	t.ReportMetric(evaluate[float64](b, answers+"[0].encodedBodySize"), "B/first")
	t.ReportMetric(evaluate[float64](b, answers+".at(-1).encodedBodySize"), "B/update")
}
