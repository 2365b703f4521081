// Package controlplane runs one replica of Switchyard's control plane, which
// watches the API server once and streams each node's view to its agent.
//
// This package only wires the parts together. A change passes through them in
// the order watch (or manifests), store, guard, view, feed, streams.
package controlplane

import (
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/trust"
)

// GuardMode says what a replica does when Kubernetes seems to be wrong about endpoints.
type GuardMode string

const (
	// GuardOff does nothing.
	GuardOff GuardMode = "off"
	// GuardReport says what GuardHold would do.
	GuardReport GuardMode = "report"
	// GuardHold keeps such endpoints in use for a limited time.
	GuardHold GuardMode = "hold"
)

// Config says how to run a replica. Start from DefaultConfig.
type Config struct {
	// Kubeconfig and Master name the API server. With neither, the pod's own
	// credentials are used.
	Kubeconfig, Master string
	// Client, if set, is used in their place.
	Client kubernetes.Interface
	// ServiceInformer, EndpointSliceInformer and NodeInformer are each used, if
	// set, in place of a watch. They must cover the whole cluster, and the caller
	// runs them.
	ServiceInformer, EndpointSliceInformer, NodeInformer cache.SharedInformer
	// Manifests, if set, is a file or folder to follow in place of an API server.
	Manifests string

	// Listen is the address for gRPC, and HTTPListen the one for HTTP.
	Listen, HTTPListen string
	// Listener and HTTPListener, if set, are used in their place. Run closes them.
	Listener, HTTPListener net.Listener

	// Name identifies this replica to people. If it is empty, that is the IP that
	// it listens on, or else the host's name.
	Name string
	// Peers are the gRPC addresses of all replicas; this one's may be among them.
	// If there are none, they are read from the slices of Service.
	Peers []string
	// Service is the replicas' own Service, as namespace/name.
	Service string
	// PodName and NodeName, if set, say where this replica runs. They go into the
	// entry that it makes for itself while no slice of Service lists it.
	PodName, NodeName string
	// AgentNodeSelector is a label selector for the Nodes that should run an agent.
	AgentNodeSelector string
	// StartupTaint, if set, is the key of a taint to remove from a Node once its
	// agent has the current view in the kernel.
	StartupTaint string
	// EndpointGuard is GuardReport if it is empty.
	EndpointGuard GuardMode

	// MaxStreams is the number of agents beyond which this replica refuses more.
	MaxStreams int
	// MaxStreamAge bounds how long an agent stays before it picks a replica again.
	MaxStreamAge time.Duration
	// Cores is how many cores the replica has been given. Under churn it uses about
	// 0.6 of each. Zero means all that the process may use.
	Cores int

	// AgentServiceAccount is the one that agents run as, as namespace/name.
	AgentServiceAccount string
	// TLSCertFile, TLSKeyFile and CAFile are the user's own serving certificate and
	// its CAs, read again as they change. Without them the replicas keep a CA of
	// their own, in a Secret named after Service.
	TLSCertFile, TLSKeyFile, CAFile string
	// CALifetime is how long each of their own CAs is valid.
	CALifetime time.Duration
	// TokenFile holds the token that this replica shows to the others.
	TokenFile string
	// Insecure turns off TLS and authentication.
	Insecure bool

	// Logger gets the logs; nil discards them.
	Logger *zap.Logger
}

// DefaultConfig returns the settings of a replica that runs in a pod.
func DefaultConfig() Config {
	return Config{
		Listen:              ":10280",
		HTTPListen:          ":10281",
		Service:             trust.DefaultService,
		AgentServiceAccount: trust.DefaultService + "-agent",
		CALifetime:          365 * 24 * time.Hour,
		TokenFile:           trust.DefaultTokenFile,
		AgentNodeSelector:   "kubernetes.io/os!=windows",
		EndpointGuard:       GuardReport,
		MaxStreams:          20000,
		MaxStreamAge:        30 * time.Minute,
	}
}

func (c *Config) check() error {
	switch {
	case c.Manifests != "" && !c.Insecure:
		return errors.New("with --manifests there is no API server to check tokens: pass --insecure, on a network that you trust")
	case (c.TLSCertFile == "") != (c.TLSKeyFile == "") || (c.TLSCertFile == "") != (c.CAFile == ""):
		return errors.New("--tls-cert-file, --tls-key-file and --ca-file go together")
	case c.CALifetime < 10*time.Second:
		return errors.New("--ca-lifetime must be at least 10s")
	case !state.Name(c.AgentServiceAccount).Valid():
		return fmt.Errorf("--agent-service-account is %q, and must be NAMESPACE/NAME", c.AgentServiceAccount)
	case c.Manifests != "" && (c.Kubeconfig != "" || c.Master != "" || c.Client != nil):
		return errors.New("--manifests takes the place of an API server, so it cannot go with --kubeconfig or --master")
	case !state.Name(c.Service).Valid():
		return fmt.Errorf("--service is %q, and must be NAMESPACE/NAME", c.Service)
	case c.MaxStreams <= 0 || c.MaxStreamAge < time.Second:
		return errors.New("--max-streams must be at least 1, and --max-stream-age at least 1s")
	case c.StartupTaint != "" && len(validation.IsQualifiedName(c.StartupTaint)) > 0:
		return fmt.Errorf("--startup-taint is %q, and must be a taint's key alone, with no value and no effect", c.StartupTaint)
	case c.StartupTaint != "" && c.Manifests != "":
		return errors.New("--startup-taint changes Nodes at the API server, so it cannot go with --manifests")
	case c.EndpointGuard != GuardOff && c.EndpointGuard != GuardReport && c.EndpointGuard != GuardHold:
		return fmt.Errorf("--endpoint-guard is %q, and must be off, report or hold", c.EndpointGuard)
	case c.Cores < 0:
		return fmt.Errorf("--cores is %d, and must be a number of cores, or 0 for all", c.Cores)
	}
	for _, peer := range c.Peers {
		if _, _, err := net.SplitHostPort(peer); err != nil {
			return fmt.Errorf("--peers: %w", err)
		}
	}
	return nil
}

func defaultName(listening net.Addr) string {
	if addr, ok := listening.(*net.TCPAddr); ok && addr.IP.IsGlobalUnicast() {
		return addr.IP.String()
	}
	host, _ := os.Hostname()
	return host
}
