// Package kubeapi makes the two reads for which an agent may need the API
// server: where the replicas are, and which CA signs them. It never watches or writes.
//
// It reads the kubeconfig itself, because client-go's clientcmd adds 1.5 MB to the
// agent's 23 MB binary, and 1.5 MB to the 20 MB of memory with which it starts.
package kubeapi

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/trust"
)

const (
	timeout  = 5 * time.Second
	maxBytes = 4 << 20
	// While the control plane is down every agent keeps asking, so the pause
	// between reads grows from minPause to maxPause.
	minPause = time.Second
	maxPause = 30 * time.Second
)

// Client reads about one control plane.
type Client struct {
	master, kubeconfig string
	service            state.Name

	replicas throttled[[]string]
	bundle   throttled[[]byte]
}

// New returns a client of the API server at master, or else of the one in the
// kubeconfig, or else of the pod's. service is that of the replicas.
func New(master, kubeconfig string, service state.Name) *Client {
	return &Client{master: master, kubeconfig: kubeconfig, service: service}
}

// Check fails if there is no way to an API server. It does not contact one.
func (c *Client) Check() error {
	_, err := c.access()
	return err
}

// Replicas returns the replicas' gRPC addresses.
func (c *Client) Replicas(ctx context.Context) ([]string, error) {
	return c.replicas.get(func() (addresses []string, _ error) {
		var list struct {
			Items []struct {
				Ports []struct {
					Name string
					Port int
				}
				Endpoints []struct{ Addresses []string }
			}
		}
		namespace, name := c.service.Split()
		// Version 0 lets the API server answer from its cache.
		query := url.Values{"labelSelector": {"kubernetes.io/service-name=" + name}, "resourceVersion": {"0"}}
		if err := c.get(ctx, "/apis/discovery.k8s.io/v1/namespaces/"+url.PathEscape(namespace)+"/endpointslices?"+query.Encode(), "EndpointSliceList", &list); err != nil {
			return nil, err
		}
		for _, slice := range list.Items {
			for _, port := range slice.Ports {
				for _, endpoint := range slice.Endpoints {
					if len(endpoint.Addresses) > 0 && port.Port > 0 && (port.Name == "grpc" || len(slice.Ports) == 1) {
						addresses = append(addresses, net.JoinHostPort(endpoint.Addresses[0], strconv.Itoa(port.Port)))
					}
				}
			}
		}
		if len(addresses) == 0 {
			return nil, fmt.Errorf("the Service %s has no endpoints", c.service)
		}
		slices.Sort(addresses)
		return slices.Compact(addresses), nil
	})
}

// Bundle returns the CA certificates that the control plane publishes.
func (c *Client) Bundle(ctx context.Context) ([]byte, error) {
	return c.bundle.get(func() ([]byte, error) {
		var configMap struct{ Data map[string]string }
		namespace, name := c.service.Split()
		err := c.get(ctx, "/api/v1/namespaces/"+url.PathEscape(namespace)+"/configmaps/"+url.PathEscape(name+trust.CASuffix)+"?resourceVersion=0", "ConfigMap", &configMap)
		if err == nil && configMap.Data[trust.CAKey] == "" {
			err = fmt.Errorf("no replica has published it in ConfigMap %s%s yet", c.service, trust.CASuffix)
		}
		return []byte(configMap.Data[trust.CAKey]), err
	})
}

// get reads an object, which must be of that kind.
func (c *Client) get(ctx context.Context, path, kind string, into any) error {
	// The files are read for every request, because tokens and certificates are rotated.
	a, err := c.access()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, a.server+path, nil)
	if err != nil {
		return err
	}
	request.Header.Set("Accept", "application/json")
	request.Header.Set("User-Agent", "switchyard-agent/"+program.Version())
	if a.token != "" {
		request.Header.Set("Authorization", "Bearer "+a.token)
	}
	transport := &http.Transport{TLSClientConfig: a.tls, Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return fmt.Errorf("reaching the API server at %s: %w", a.server, err)
	}
	defer response.Body.Close()
	var head struct {
		Kind, Message string
		Metadata      struct{ ResourceVersion, Continue string }
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxBytes))
	if err == nil {
		err = json.Unmarshal(body, &head)
	}
	switch {
	case response.StatusCode != http.StatusOK:
		return fmt.Errorf("the API server at %s answers: %s", a.server, cmp.Or(head.Message, response.Status))
	case err != nil:
		return fmt.Errorf("reading the reply of the API server at %s: %w", a.server, err)
	case head.Kind != kind || head.Metadata.ResourceVersion == "" || head.Metadata.Continue != "":
		return fmt.Errorf("the reply of the API server at %s is no whole %s, and begins %.60q", a.server, kind, body)
	}
	return json.Unmarshal(body, into)
}

// throttled spaces out reads of the API server. It repeats the last answer when it
// is asked again too soon, and the last good one when a read fails.
type throttled[T any] struct {
	mu       sync.Mutex
	value    T
	err      error
	known    bool
	pause    time.Duration
	nextRead time.Time
}

func (p *throttled[T]) get(read func() (T, error)) (T, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if overdue := time.Since(p.nextRead); overdue >= 0 {
		p.pause = min(2*p.pause, maxPause)
		if overdue > maxPause {
			p.pause = minPause
		}
		if value, err := read(); err == nil || !p.known {
			p.value, p.err, p.known = value, err, err == nil
		}
		p.nextRead = time.Now().Add(p.pause/2 + rand.N(p.pause/2))
	}
	return p.value, p.err
}
