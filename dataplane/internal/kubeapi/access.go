package kubeapi

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

const serviceAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// connect returns the API server's URL, and a transport that carries the credentials.
func (c *Client) connect() (server string, _ http.RoundTripper, _ error) {
	config, err := c.restConfig()
	if err != nil {
		return "", nil, err
	}
	tlsConfig, tlsErr := rest.TLSConfigFor(config)
	transport, err := rest.HTTPWrappersForConfig(config, &http.Transport{TLSClientConfig: tlsConfig, Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true})
	return config.Host, transport, errors.Join(tlsErr, err)
}

func (c *Client) restConfig() (config *rest.Config, _ error) {
	if c.kubeconfig == "" {
		return podConfig(c.master, serviceAccountDir)
	}
	file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: c.kubeconfig}).Load()
	if err == nil {
		for _, cluster := range file.Clusters {
			cluster.Server = serverURL(cmp.Or(c.master, cluster.Server))
		}
		config, err = clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
	}
	if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig %s: %w", c.kubeconfig, err)
	}
	return config, nil
}

// podConfig is not client-go's, which insists on the variables even if a server is named.
func podConfig(server, dir string) (*rest.Config, error) {
	// The variables usually hold a ClusterIP, which works only once the node has Service rules.
	if host := os.Getenv("KUBERNETES_SERVICE_HOST"); server == "" && host != "" {
		server = net.JoinHostPort(host, cmp.Or(os.Getenv("KUBERNETES_SERVICE_PORT"), "443"))
	}
	if server == "" {
		return nil, errors.New("there is no API server to ask: pass --master or --kubeconfig")
	}
	return &rest.Config{Host: serverURL(server), BearerTokenFile: filepath.Join(dir, "token"), TLSClientConfig: rest.TLSClientConfig{CAFile: filepath.Join(dir, "ca.crt")}}, nil
}

// serverURL takes a server that has no scheme to speak TLS.
func serverURL(server string) string {
	if server != "" && !strings.Contains(server, "://") {
		server = "https://" + server
	}
	return strings.TrimSuffix(server, "/")
}
