//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

// answers runs one command until it has an exit status and prints each phrase. All white space counts as one blank.
func (c *cluster) answers(command string, status int, phrases ...string) {
	c.t.Helper()
	var output string
	eventually(c.t, func() (err error) {
		output, err = c.try(fmt.Sprintf("status=0; switchyard %s 2>&1 || status=$?; [[ $status == %d ]]", command, status))
		for _, phrase := range phrases {
			err = errors.Join(err, contains(strings.Join(strings.Fields(output), " "), phrase))
		}
		return err
	})
	c.t.Logf("$ switchyard %s\n%s", command, output)
}

// bundleHas makes a bundle, and wants each of some files to have a phrase.
func (c *cluster) bundleHas(flags string, phrases map[string]string) {
	c.t.Helper()
	s := c.with("DIR=" + c.t.TempDir())
	c.t.Log(s.run(`switchyard bundle ` + flags + ` $DIR/b.tar.gz 2>&1; tar -C $DIR -xf $DIR/b.tar.gz; du -h $DIR/b.tar.gz
		if grep -rE 'eyJ[[:alnum:]_-]{8,}\.|PRIVATE KEY' $DIR/switchyard-bundle; then exit 1; fi`))
	for file, phrase := range phrases {
		must(c.t, contains(s.run("cat $DIR/switchyard-bundle/"+file), phrase))
	}
}

func TestMachinesAnswerEachQuestionOfTheOnCall(t *testing.T) {
	c := installed(t)
	const web = "service/web -n drill"
	server, client := c.nodes[1], c.nodes[2]
	serverIP := func() string {
		return c.run(`kubectl -n drill get pods -l app=web -o 'jsonpath={.items[0].status.podIP}'`)
	}
	onHost := func(node, script string) {
		_, err := c.onHost(node, script)
		must(t, err)
	}

	t.Log("a rollout")
	old := serverIP()
	c.replaceServers()
	c.answers("history "+web, 0, old, "ready -> terminating", "3 nodes: half in", "all in")
	c.answers("explain "+web+" --probe", 0, "on 3 nodes", "used "+serverIP(), "No node differs", "every step works")
	c.answers("explain "+c.run("kubectl -n drill get pods -l app=web -o name | sed 1q")+" -n drill", 0, "Service drill/web", "used")
	c.bundleHas("", map[string]string{
		"history.txt": old, "status.txt": "Healthy", "settings/agent.json": "switchyard-agent", "events/switchyard.txt": "Starting",
		"replicas/*/controlplane.log": "Serving", "replicas/*/metrics.txt": "switchyard_streams",
		"nodes/" + client + "/view.txt": serverIP(), "nodes/" + client + "/kernel/nft-list-ruleset.txt": serverIP(),
		"nodes/" + client + "/*/agent.log": "Following a replica", "nodes/" + client + "/agent/view.jsonl": serverIP(),
	})
	c.stopTraffic(c.nodes...)

	t.Log("a foreign DROP")
	t.Cleanup(func() { onHost(server, "iptables -D FORWARD -j DROP || true") })
	onHost(server, "iptables -I FORWARD -j DROP")
	c.answers("explain "+web+" --probe --node "+server, 2, "agrees", "the node's firewall drops what it forwards", "-j DROP")
	c.answers("explain "+web+" --probe --node "+client, 2, "endpoints cannot be reached even without the Service")
	c.answers("history "+web+" --since 1s", 0, "No entry matches")
	c.bundleHas("--node "+server, map[string]string{"nodes/" + server + "/kernel/iptables-*-save-c.txt": "-A FORWARD -j DROP"})
	onHost(server, "iptables -D FORWARD -j DROP")

	t.Log("a node that is cut off")
	t.Cleanup(func() { c.onMachines("nft delete table ip cut || true", client) })
	c.onMachines(cutOff("switchyard-age", 10280), client)
	old = serverIP()
	c.replaceServers()
	c.answers("status", 2, client, "last heard")
	c.answers("explain "+web+" --node "+client, 2, "What this node does now is not known", old+" node", "ready absent", "wanted "+serverIP())
	c.answers("explain "+web, 2, "not known to have this view: "+client)
	c.answers("history --node "+client, 0, "not confirmed by "+client, client+": in sync -> ")
	c.bundleHas("", map[string]string{"nodes/" + client + "/kernel/nft-list-ruleset.txt": old, "nodes/" + client + "/view.txt": serverIP()})
	c.onMachines("nft delete table ip cut", client)
	c.run("switchyard status --wait")
	c.answers("history "+web+" --node "+client+" --limit 3", 0, "(slowest: "+client)

	t.Log("no ready pod")
	t.Cleanup(func() { c.run("kubectl -n drill delete deployment web") })
	c.run(`
		kubectl -n drill patch deployment web --type=json -p '[{"op": "replace", "path": "/spec/template/spec/containers/0/readinessProbe/tcpSocket/port", "value": 1},
			{"op": "replace", "path": "/spec/strategy", "value": {"type": "Recreate"}}]'`)
	c.answers("explain "+web, 2, "not ready", "no endpoint in use")
	c.answers("explain "+web+" --probe --node "+client, 2, "there is no endpoint to send to")
	c.answers("history "+web+" --limit 4", 0, "absent -> not ready", "no endpoint can take a connection")
	c.bundleHas("--node "+client, map[string]string{"history.txt": "no endpoint can take a connection"})
}
