//go:build integration

package fleet

import (
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

var options = harness.Flags()

func TestMain(m *testing.M) { netns.Main(m) }

// The command's exit statuses.
const (
	well    = 0
	noReply = 1
	badNews = 2
)

var clusterCIDR = "--cluster-cidr=" + lab.PodRange.String()

// stage is a cluster whose replicas know of each other through their Service.
type stage struct {
	*harness.Cluster
	t *testing.T
}

func newStage(t *testing.T, source harness.Source, replicas int) stage {
	s := stage{harness.New(t, harness.Options{Mode: options.Mode, Source: source, Replicas: replicas}), t}
	var endpoints []objects.Endpoint
	for _, replica := range s.ControlPlanes {
		endpoints = append(endpoints, objects.Endpoint{IP: replica.Host.IP})
	}
	s.Apply(ownService().Backed(endpoints...)...)
	return s
}

func ownService() *objects.Service {
	grpc, http := objects.Port(lab.TCP, proxy.GRPCPort, proxy.GRPCPort), objects.Port(lab.TCP, proxy.HTTPPort, proxy.HTTPPort)
	grpc.Name, http.Name = "grpc", "http"
	service := objects.NewService("switchyard", grpc, http).Families(lab.IPv4)
	service.Namespace = "kube-system"
	return service
}

// join starts a node's agent on one replica, and returns once it is in sync there.
func (s stage) join(node *lab.Node, mode proxy.Mode, replica int, flags ...string) *lab.Process {
	s.t.Helper()
	agent, err := proxy.StartAgent(node, mode, s.ControlPlanes[replica:replica+1], flags...)
	harness.Must(s.t, err)
	harness.Inspect(s.t, s.ControlPlanes[replica].Address).AwaitNode(node.Name, func(status *pb.NodeStatus) bool {
		return status.GetState() == pb.NodeState_NODE_STATE_IN_SYNC && status.GetReplica() == s.replicaName(replica)
	})
	return agent
}

func (s stage) replicaName(i int) string { return s.ControlPlanes[i].Host.IP[lab.IPv4].String() }

// ask runs the command against one replica.
func (s stage) ask(replica int, args ...string) outcome {
	s.t.Helper()
	return run(s.t, command(s.t, append(args, s.flags(replica)...)...))
}

func (s stage) flags(replica int) []string {
	return []string{"--insecure", "--control-plane=" + s.ControlPlanes[replica].Address}
}

// await returns once a Service is on every node.
func (s stage) await(replica int, service *objects.Service) {
	s.t.Helper()
	s.ask(replica, "wait", "service/"+service.Name, "--timeout=5m").want(well, "is live on")
}

// command prepares a run of switchyard that finds no kubeconfig and no HTTP proxy.
func command(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	program, err := lab.FindSwitchyardProgram("switchyard")
	harness.Must(t, err)
	cmd := exec.Command(program, args...)
	cmd.Env = []string{"HOME=/nonexistent"}
	return cmd
}

// outcome is a finished run of a program.
type outcome struct {
	t              *testing.T
	line           string
	status         int
	stdout, stderr string
}

func run(t *testing.T, cmd *exec.Cmd) outcome {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); !errors.As(err, new(*exec.ExitError)) {
		harness.Must(t, err)
	}
	return outcome{t, strings.Join(cmd.Args[1:], " "), cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func (o outcome) String() string {
	return fmt.Sprintf("%.300s: exit status %d\n%s%s", o.line, o.status, o.stderr, o.stdout)
}

// check fails unless the run had this status and printed each phrase. All white space counts as one blank.
func (o outcome) check(status int, phrases ...string) error {
	if o.status != status {
		return fmt.Errorf("want exit status %d from %s", status, o)
	}
	printed := strings.Join(strings.Fields(o.stderr+o.stdout), " ")
	for _, phrase := range phrases {
		if !strings.Contains(printed, phrase) {
			return fmt.Errorf("want %q from %s", phrase, o)
		}
	}
	return nil
}

func (o outcome) want(status int, phrases ...string) outcome {
	o.t.Helper()
	harness.Must(o.t, o.check(status, phrases...))
	return o
}

func (o outcome) without(phrases ...string) outcome {
	o.t.Helper()
	for _, phrase := range phrases {
		if strings.Contains(o.stdout, phrase) {
			o.t.Fatalf("want no %q from %s", phrase, o)
		}
	}
	return o
}

func decode[M proto.Message](t *testing.T, document string, into M) M {
	t.Helper()
	if err := protojson.Unmarshal([]byte(document), into); err != nil {
		t.Fatalf("%v in:\n%s", err, document)
	}
	return into
}

func grpcurl(t *testing.T, args ...string) outcome {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "grpcurl", append([]string{"-connect-timeout=60"}, args...)...)
	cmd.Env = []string{}
	return run(t, cmd)
}
