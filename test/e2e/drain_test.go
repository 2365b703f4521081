//go:build e2e

package e2e

import (
	"context"
	_ "embed"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/e2e/load"
)

const (
	rollouts  = 20
	drainHook = `{"httpGet": {"port": 10283, "path": "/drain"}}`
)

// setHook gives the servers, which die on SIGTERM, another preStop hook.
func (c *cluster) setHook(handler string) {
	c.t.Helper()
	c.with("HOOK=" + handler).run(`
		kubectl -n drill patch deployment web --type=json -p '[{"op": "add", "path": "/spec/template/spec/containers/0/lifecycle", "value": {"preStop": '"$HOOK"'}}]'` + awaitRollout)
}

// awaitRollout also waits for the old pods to go.
const awaitRollout = `
	kubectl -n drill rollout status deployment web --timeout=3m
	until [[ $(kubectl -n drill get pods -l app=web -o name | wc -l) == 2 ]]; do sleep 0.1; done`

const roll = `
	kubectl -n drill set env deployment/web ROLLED=$(date +%s%N)` + awaitRollout

// rollWithLateSlices deletes the old pods itself, since the slice controller can only be paused with the Deployments' own.
const rollWithLateSlices = `
	old=$(kubectl -n drill get pods -l app=web -o name)
	kubectl -n drill patch deployment web -p '{"spec": {"minReadySeconds": 60}}'
	kubectl -n drill set env deployment/web ROLLED=$(date +%s%N)
	until [[ $(kubectl -n drill get endpointslices -l kubernetes.io/service-name=web -o 'jsonpath={.items[*].endpoints[*].conditions.ready}') == 'true true true true' ]]; do sleep 0.2; done
	trap '$MACHINES on node1 sh -c "kill -CONT \$(pidof kube-controller-manager)"' EXIT
	$MACHINES on node1 sh -c 'kill -STOP $(pidof kube-controller-manager)'
	kubectl -n drill delete --wait=false $old
	kubectl -n drill patch deployment web -p '{"spec": {"minReadySeconds": 0}}'
	sleep 3
	$MACHINES on node1 sh -c 'kill -CONT $(pidof kube-controller-manager)'` + awaitRollout

// holdsDuring runs a script again and again, and returns how long the agents held each pod, sorted.
func (c *cluster) holdsDuring(what, script string) (holds []time.Duration) {
	c.t.Helper()
	began := time.Now()
	for range rollouts {
		c.run(script)
	}
	took := time.Since(began)
	logs := c.with("SINCE="+began.UTC().Format(time.RFC3339), "A="+c.nodes[0], "B="+c.nodes[1]).run(`
		for node in $A $B; do
			kubectl -n kube-system logs --since-time=$SINCE -c agent \
				$(kubectl -n kube-system get pods -l app.kubernetes.io/component=agent --field-selector spec.nodeName=$node -o name)
		done`)
	outcomes := map[string]int{}
	for _, line := range regexp.MustCompile(`(?m)^(\S+).*Letting a pod stop.*"outcome": ?"(\w+)", ?"held": ?"([^"]+)"`).FindAllStringSubmatch(logs, -1) {
		held, err := time.ParseDuration(line[3])
		must(c.t, err)
		holds, outcomes[line[2]] = append(holds, held.Round(time.Millisecond)), outcomes[line[2]]+1
	}
	if len(holds) < 2*rollouts {
		c.t.Fatalf("%s: the agents have held only %d pods:\n%s", what, len(holds), logs)
	}
	slices.Sort(holds)
	c.t.Logf("%s: %d rolling updates of %s each; pods were held for %s at the median and %s at most; outcomes %v",
		what, rollouts, (took / rollouts).Round(100*time.Millisecond), holds[len(holds)/2], holds[len(holds)-1], outcomes)
	return holds
}

// lossDuring sends from outside to a node while a function runs. Ten clients leave no gap of over 5 ms.
func (c *cluster) lossDuring(node string, clients int, f func()) (sum load.Result) {
	target, results := c.nodeTarget(node), make(chan load.Result, clients)
	ctx, cancel := context.WithCancel(c.t.Context())
	for range clients {
		go func() { results <- load.Run(ctx, target) }()
		time.Sleep(5 * time.Millisecond)
	}
	f()
	cancel()
	for range clients {
		result := <-results
		sum.Sent, sum.Lost = sum.Sent+result.Sent, sum.Lost+result.Lost
	}
	return sum
}

//go:embed testdata/doomed.yaml
var doomedServer string

func TestMachinesLoseNoRequestToRollouts(t *testing.T) {
	c := installed(t)
	c.follow("drain.md", "Turn it on")
	c.follow("guard.md", "Turn it on")
	// The next drill could not apply its own hook over another.
	t.Cleanup(func() { c.run("kubectl -n drill delete deployment web") })
	c.setHook(drainHook)
	c.holdsDuring("as usual", roll)
	if holds := c.holdsDuring("with the slice controller paused", rollWithLateSlices); holds[len(holds)/2] < 2*time.Second {
		t.Errorf("the slices were not late: the pods were held for %v", holds)
	}

	off := c.addNode()
	s := c.with("NODE="+off, "OBJECTS="+doomedServer)
	t.Cleanup(func() { s.run("kubectl -n drill delete service doomed") })
	s.run(`
		sed -e "s|REGISTRY|$REGISTRY|" -e "s|NODE|$NODE|" <<<"$OBJECTS" | kubectl apply -f -
		kubectl -n drill wait pod doomed --for=condition=Ready --timeout=3m
		kubectl -n drill wait endpointslices -l kubernetes.io/service-name=doomed --for='jsonpath={.endpoints[0].conditions.ready}=true'
		$MACHINES stop $NODE`)
	// The guard must leave a dead node's endpoint alone, so a wait that begins when it turns unready has to end.
	gone := make(chan error, 1)
	go func() {
		output, err := s.try(`
			ip=$(kubectl -n drill get pod doomed -o 'jsonpath={.status.podIP}')
			kubectl -n drill wait endpointslices -l kubernetes.io/service-name=doomed --for='jsonpath={.endpoints[0].conditions.ready}=false' --timeout=3m
			switchyard wait --gone endpoint/$ip --skip-down --timeout=30s
			kubectl -n kube-system logs -l app.kubernetes.io/component=controlplane --tail=-1 >log
			if grep EndpointsHeld log; then exit 1; fi`)
		t.Log(output)
		gone <- err
	}()
	c.holdsDuring("with a node switched off", roll)
	must(t, <-gone)

	c.setHook(`{"exec": {"command": ["sleep", "5"]}}`)
	began := time.Now()
	c.run(roll + roll + roll)
	t.Logf("with sleep 5, a rolling update takes %s", (time.Since(began) / 3).Round(100*time.Millisecond))
	c.setHook("null")
	c.stopTraffic(c.nodes...)
	usual := c.lossDuring(c.nodes[2], 10, func() { c.run(strings.Repeat(roll, rollouts)) })
	late := c.lossDuring(c.nodes[2], 10, func() { c.run(rollWithLateSlices) })
	t.Logf("with no hook, %d of %d requests were lost in %d rolling updates, and %d of %d in one with late slices", usual.Lost, usual.Sent, rollouts, late.Lost, late.Sent)
	if usual.Lost+late.Lost == 0 {
		t.Error("no request was lost without the hook, so the drill shows nothing")
	}
}
