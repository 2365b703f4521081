//go:build integration

package fleet

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestSnapshotsCanBeCompared(t *testing.T) {
	t.Parallel()
	const endpoints = 5000 // more than one message holds
	s := newStage(t, harness.Manifests, 1)
	here, there := s.AddNode("here"), s.AddNode("there")
	pod, fakes := s.AddPod(here, "a"), s.AddFakePods("fake-pods")
	web, huge := objects.NewService("web").Families(lab.IPv4).LoadBalancer("192.0.2.0/24").ExternalLocal(), objects.NewService("huge").Families(lab.IPv4)
	huge.Namespace = "bulk"
	s.Apply(append(web.BackedBy(pod), huge.Backed(fakes.Endpoints(0, endpoints)...)...)...)
	s.join(here, proxy.NFTables, 0)

	// The agent may have joined before the replica had read the last file.
	harness.Eventually(t, func() error {
		if got := s.ask(0, "snapshot", here.Name, "--service=web").stdout; !strings.Contains(got, "default/web") {
			return fmt.Errorf("the Service has not arrived: %s", got)
		}
		return nil
	})
	ours := s.ask(0, "snapshot", here.Name).want(well, "Node here: 3 Services")
	theirs := strings.Split(s.ask(0, "snapshot", there.Name).want(well).stdout, "\n")
	extra := slices.DeleteFunc(strings.Split(ours.stdout, "\n"), func(line string) bool { return slices.Contains(theirs, line) })
	if want := fmt.Sprint("local-endpoint  ", pod.Addr(objects.PodPort)); len(extra) != 1 || !strings.HasSuffix(extra[0], want) {
		t.Errorf("the nodes differ in %q, want only %q", extra, want)
	}
	t.Log(s.ask(0, "snapshot", here.Name, "--service=web").want(well, "admits 192.0.2.0/24", "externalTrafficPolicy=Local").without("huge"))
	s.ask(0, "snapshot", "nowhere", "--service=web").want(well, "there is no such Node")

	bulk := decode(t, s.ask(0, "snapshot", here.Name, "-n", "bulk", "-o", "json").want(well).stdout, &pb.GetSnapshotResponse{}).GetServices()
	if len(bulk) != 1 || len(bulk[0].GetPorts()) != 1 || len(bulk[0].GetPorts()[0].GetClusterEndpoints()) != endpoints {
		t.Errorf("want one Service with one port of %d endpoints, got %.300s", endpoints, fmt.Sprint(bulk))
	}

	complete := func(words ...string) outcome {
		return run(t, command(t, slices.Concat([]string{"__complete"}, s.flags(0), words)...))
	}
	complete("snapshot", "th").want(well, "there :4")
	complete("wait", "-n", "bulk", "").want(well, "service/huge :4").without("web")

	harness.Must(t, s.ControlPlanes[0].Kill())
	s.ask(0, "snapshot", here.Name).want(noReply, "no replica answers", "connection refused")
	onNode := func(node *lab.Node, args ...string) (o outcome) {
		cmd := command(t, append([]string{"snapshot", "--local"}, args...)...)
		harness.Must(t, node.Net.Do(func() error { o = run(t, cmd); return nil }))
		return o
	}
	if diff := cmp.Diff(ours.stdout, onNode(here).want(well).stdout); diff != "" {
		t.Errorf("the agent's own view (-replica's +agent's):\n%s", diff)
	}
	onNode(here, "-n", "default").want(well, "default/web").without("huge")
	onNode(here, there.Name).want(noReply, `the agent here is that of "here"`)
	onNode(there).want(noReply, "Run this on the node")
}
