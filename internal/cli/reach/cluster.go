package reach

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// apiTimeout bounds one request to the API server.
const apiTimeout = 30 * time.Second

// cluster is what the kubeconfig leads to. Nothing is read until it is needed.
type cluster struct {
	kubeconfig  clientcmd.ClientConfig
	service     state.Name
	forwardOnly bool
	api         func() (*api, error)
	issued      issuedToken
}

type api struct {
	config    *rest.Config
	core      coreclient.CoreV1Interface
	discovery discoveryclient.DiscoveryV1Interface
}

func newCluster(options Options) *cluster {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = options.Kubeconfig
	c := &cluster{
		kubeconfig:  clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: options.Context}),
		service:     state.Name(options.Service),
		forwardOnly: options.PortForward,
	}
	c.api = sync.OnceValues(c.connect)
	return c
}

func (c *cluster) connect() (*api, error) {
	config, err := c.kubeconfig.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("there is no kubeconfig: pass --kubeconfig, " +
			"or name a replica with --control-plane and add either --ca-file and --token, or --insecure")
	} else if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	config.UserAgent, config.WarningHandler = "switchyard/"+program.Version(), rest.NoWarnings{}
	bounded := rest.CopyConfig(config)
	bounded.Timeout = apiTimeout
	core, coreErr := coreclient.NewForConfig(bounded)
	discovery, discoveryErr := discoveryclient.NewForConfig(bounded)
	if err := cmp.Or(coreErr, discoveryErr); err != nil {
		return nil, fmt.Errorf("using the kubeconfig: %w", err)
	}
	return &api{config, core, discovery}, nil
}

// APIConfig returns the way to the API server, with the user's own rights.
func (c *Client) APIConfig() (*rest.Config, error) {
	api, err := c.cluster.api()
	if err != nil {
		return nil, err
	}
	config := rest.CopyConfig(api.config)
	config.Timeout = apiTimeout
	return config, nil
}

// Namespace returns that of the kubeconfig's context, or else "default".
func (c *Client) Namespace() (string, error) {
	namespace, _, err := c.cluster.kubeconfig.Namespace()
	if err != nil && !clientcmd.IsEmptyConfig(err) {
		return "", fmt.Errorf("reading the kubeconfig: %w", err)
	}
	return cmp.Or(namespace, metav1.NamespaceDefault), nil
}
