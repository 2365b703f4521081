// Command switchyard-controlplane runs one replica of the control plane.
package main

import (
	"fmt"
	"net"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/switchyard-proxy/switchyard/controlplane"
	"github.com/switchyard-proxy/switchyard/internal/program"
)

func main() {
	config := controlplane.DefaultConfig()
	config.PodName, config.NodeName = os.Getenv("POD_NAME"), os.Getenv("NODE_NAME")
	config.Cores, _ = strconv.Atoi(os.Getenv("CPU_REQUEST")) // the chart sets it, to a whole number
	var logging program.Logging
	var profileListen string
	command := &cobra.Command{
		Use:   "switchyard-controlplane",
		Short: "Watch the API server once, and stream each node's view to its agent",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) (err error) {
			if config.Logger, _, err = logging.Logger(); err != nil {
				return err
			}
			if profileListen != "" {
				listener, err := net.Listen("tcp", profileListen)
				if err != nil {
					return fmt.Errorf("--profile-listen: %w", err)
				}
				go func() { _ = program.ServeHTTP(command.Context(), listener, program.Profiles()) }()
			}
			return controlplane.Run(command.Context(), config)
		},
	}
	flags := command.Flags()
	flags.StringVar(&config.Kubeconfig, "kubeconfig", "", "The kubeconfig file for the API server. By default the pod's own credentials are used.")
	flags.StringVar(&config.Master, "master", "", "The API server's URL. Give its real address: its ClusterIP depends on Switchyard.")
	flags.StringVar(&config.Manifests, "manifests", "", "A file or folder of Services, EndpointSlices and Nodes to follow in place of an API server.")
	flags.StringVar(&config.Listen, "listen", config.Listen, "The address for gRPC.")
	flags.StringVar(&config.HTTPListen, "http-listen", config.HTTPListen, "The address for /livez, /readyz, /metrics and the dashboard.")
	flags.StringVar(&config.Name, "name", "", "This replica's name in the fleet view and in Events. By default the IP in --listen, or the host's name.")
	flags.StringSliceVar(&config.Peers, "peers", nil, "The gRPC addresses of all replicas, as HOST:PORT. By default they are read from the slices of --service.")
	flags.StringVar(&config.Service, "service", config.Service, "The replicas' own Service, as NAMESPACE/NAME.")
	flags.StringVar(&config.AgentNodeSelector, "agent-node-selector", config.AgentNodeSelector, "A label selector for the Nodes that should run an agent.")
	flags.StringVar(&config.StartupTaint, "startup-taint", "", "The key of a taint to remove from each Node once its agent has the current view in the kernel.")
	flags.StringVar((*string)(&config.EndpointGuard), "endpoint-guard", string(config.EndpointGuard),
		"What to do when a kubelet is lost and its node is not, or a Service's slices vanish: hold the endpoints for a time, report only, or off.")
	flags.IntVar(&config.MaxStreams, "max-streams", config.MaxStreams, "The number of agents beyond which this replica refuses more.")
	flags.DurationVar(&config.MaxStreamAge, "max-stream-age", config.MaxStreamAge, "The longest that an agent stays before it picks a replica again.")
	flags.IntVar(&config.Cores, "cores", config.Cores, "How many cores this replica has been given; under churn it uses about 0.6 of each. By default $CPU_REQUEST, or else all.")
	flags.StringVar(&config.AgentServiceAccount, "agent-service-account", config.AgentServiceAccount, "The service account that agents run as, as NAMESPACE/NAME.")
	flags.StringVar(&config.TLSCertFile, "tls-cert-file", "", "Your own serving certificate, for the DNS name switchyard-controlplane. By default the replicas keep a CA and sign their own.")
	flags.StringVar(&config.TLSKeyFile, "tls-key-file", "", "The key of --tls-cert-file.")
	flags.StringVar(&config.CAFile, "ca-file", "", "The CAs that sign --tls-cert-file. They are published for agents. All three files are read again as they change.")
	flags.DurationVar(&config.CALifetime, "ca-lifetime", config.CALifetime, "How long each of the replicas' own CAs is valid. A new one is made every half of that.")
	flags.StringVar(&config.TokenFile, "token-file", config.TokenFile, "The token, for the audience switchyard, that this replica shows to the others.")
	flags.BoolVar(&config.Insecure, "insecure", false, "Use no TLS and no authentication. For labs only.")
	flags.StringVar(&profileListen, "profile-listen", "", "An address for Go's profiles, under /debug/pprof/. They need no token, so keep to loopback. Off by default.")
	logging.AddFlags(flags)
	program.Main(command)
}
