//go:build e2e

package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"os/exec"

	"github.com/switchyard-proxy/switchyard/test/e2e/load"
)

// sender is one client that keeps sending.
type sender struct {
	name string
	stop func() (load.Result, error)
}

// target reads the addresses of both Services, each by the same JSONPath.
func (c *cluster) target(prefix, jsonPath string) load.Target {
	c.t.Helper()
	address := func(service string) netip.AddrPort {
		parsed, err := netip.ParseAddrPort(prefix + c.run("kubectl -n drill get service "+service+" -o 'jsonpath="+jsonPath+"'"))
		must(c.t, err)
		return parsed
	}
	return load.Target{HTTP: address("web"), DNS: address("dns")}
}

func (c *cluster) clusterTarget() load.Target {
	return c.target("", "{.spec.clusterIP}:{.spec.ports[0].port}")
}

func (c *cluster) nodeTarget(node string) load.Target {
	ip := c.with("NODE=" + node).run(`kubectl get node $NODE -o 'jsonpath={.status.addresses[?(@.type=="InternalIP")].address}'`)
	return c.target(ip, ":{.spec.ports[0].nodePort}")
}

// startTraffic sends to the ClusterIPs from a pod on each of the nodes, and to their NodePorts from outside.
func (c *cluster) startTraffic(nodes ...string) {
	c.t.Helper()
	for _, node := range nodes {
		c.senders[node] = []*sender{c.sendFromPod(node), c.sendFromOutside(node)}
	}
}

func (c *cluster) sendFromOutside(node string) *sender {
	target, results := c.nodeTarget(node), make(chan load.Result, 1)
	ctx, cancel := context.WithCancel(context.Background())
	go func() { results <- load.Run(ctx, target) }()
	return &sender{"outside to " + node, func() (load.Result, error) {
		cancel()
		return <-results, nil
	}}
}

func (c *cluster) sendFromPod(node string) *sender {
	c.t.Helper()
	pod, err := c.podOn(node, "client")
	must(c.t, err)
	target := c.clusterTarget()
	command := exec.Command("kubectl", "-n", "drill", "exec", "--stdin", pod, "--", "workload", "send", target.HTTP.String(), target.DNS.String())
	command.Stderr = os.Stderr
	input, inputErr := command.StdinPipe()
	pipe, outputErr := command.StdoutPipe()
	must(c.t, errors.Join(inputErr, outputErr, command.Start()))
	output := bufio.NewReader(pipe)
	_, err = output.ReadString('\n')
	must(c.t, err)
	return &sender{"a pod on " + node, func() (result load.Result, err error) {
		err = errors.Join(input.Close(), json.NewDecoder(output).Decode(&result), command.Wait())
		return result, err
	}}
}

// stopTraffic fails the drill if a request from or through one of the nodes was lost.
func (c *cluster) stopTraffic(nodes ...string) {
	c.t.Helper()
	for _, node := range nodes {
		for _, s := range c.senders[node] {
			result, err := s.stop()
			if err != nil || result.Lost > 0 || result.Sent == 0 {
				c.t.Errorf("from %s, %d of %d requests were lost (%v): %q", s.name, result.Lost, result.Sent, err, result.Examples)
			}
			c.requests += result.Sent
		}
		delete(c.senders, node)
	}
}
