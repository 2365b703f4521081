package controlplane

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/connrotation"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/membership"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/watch"
	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
)

// connect returns the way to the API server, and its address if that is known.
func (c *Config) connect() (_ watch.Options, address string, _ error) {
	options := watch.Options{Client: c.Client, Services: c.ServiceInformer, Slices: c.EndpointSliceInformer, Nodes: c.NodeInformer}
	if c.Client != nil {
		return options, "", nil
	}
	config, err := c.restConfig()
	if err != nil {
		return options, "", err
	}
	dialer := connrotation.NewDialer((&net.Dialer{Timeout: 5 * time.Second, KeepAlive: 30 * time.Second}).DialContext)
	config.Dial, options.CloseConnections = dialer.DialContext, dialer.CloseAll
	config.UserAgent = "switchyard-controlplane/" + program.Version()
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	// Each kind of request has a limit of its own, so that none can starve another.
	config.QPS = -1
	config.Wrap(watch.CheckJSONLists)
	if options.Client, err = kubernetes.NewForConfig(config); err != nil {
		return options, "", fmt.Errorf("making a client for %s: %w", config.Host, err)
	}
	if server, err := url.Parse(config.Host); err == nil {
		address = net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), "443"))
	}
	return options, address, nil
}

func (c *Config) restConfig() (*rest.Config, error) {
	if c.Kubeconfig == "" {
		config, err := rest.InClusterConfig()
		if err == nil {
			config.Host = cmp.Or(c.Master, config.Host)
			return config, nil
		}
		if c.Master == "" {
			return nil, fmt.Errorf("no API server: outside a pod, pass --kubeconfig or --manifests (%w)", err)
		}
	}
	config, err := clientcmd.BuildConfigFromFlags(c.Master, c.Kubeconfig)
	if err != nil {
		return nil, fmt.Errorf("reading --kubeconfig: %w", err)
	}
	return config, nil
}

// viewOptions reserves those of the addresses that are IPs. A wildcard stands
// for each address of this machine.
func (c *Config) viewOptions(addresses []string) view.Options {
	options := view.Options{OwnService: state.Name(c.Service), Identify: c.Manifests == ""}
	for _, address := range addresses {
		socket, err := netip.ParseAddrPort(address)
		if err != nil {
			continue
		}
		for _, addr := range membership.Addresses(socket) {
			if !socket.Addr().IsUnspecified() {
				options.Servers = append(options.Servers, netip.AddrPortFrom(addr, socket.Port()))
			} else if addr.IsGlobalUnicast() {
				options.Reachable = append(options.Reachable, netip.AddrPortFrom(addr, socket.Port()))
			}
		}
	}
	return options
}
