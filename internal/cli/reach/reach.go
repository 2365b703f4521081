// Package reach gets a person's tools to a replica: it finds the replicas, the CA
// and a token, and picks a route that works. It prints nothing, and does not
// know what is asked once the route is there.
package reach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// The ports of a replica that nothing else is known of.
const (
	DefaultGRPCPort = 10280
	DefaultHTTPPort = 10281
)

// The replica in use is checked regularly, so that a frozen one is noticed.
const (
	healthCheckPeriod  = 2 * time.Second
	healthCheckTimeout = 8 * time.Second
)

// Options say how to reach a replica. What they leave out comes through the kubeconfig.
type Options struct {
	Kubeconfig, Context string
	// Service is the replicas' own, as namespace/name.
	Service string
	// Addresses are replicas' gRPC addresses, and HTTPPort is their other port.
	Addresses []string
	HTTPPort  uint16
	// PortForward rules out direct routes.
	PortForward   bool
	CAFile, Token string
	Insecure      bool
	// Probe says that a token which is issued must allow probes.
	Probe bool
}

// Client keeps to one replica for as long as that answers. It is safe for concurrent use.
type Client struct {
	options Options
	cluster *cluster

	mu      sync.Mutex
	current *link
}

// New checks the options. It reads no file and makes no connection.
func New(options Options) (*Client, error) {
	switch {
	case !state.Name(options.Service).Valid():
		return nil, fmt.Errorf("--control-plane-service is %q, and must be NAMESPACE/NAME", options.Service)
	case options.Insecure && (options.CAFile != "" || options.Token != ""):
		return nil, errors.New("--insecure uses no TLS and sends no token, so it cannot go with --ca-file or --token")
	case options.PortForward && len(options.Addresses) > 0:
		return nil, errors.New("--port-forward finds the replicas' pods by itself, so it cannot go with --control-plane")
	}
	return &Client{options: options, cluster: newCluster(options)}, nil
}

// Check finds the mistakes that no later try can get past: those in the flags,
// and in the files that they name. It makes no connection.
func (c *Client) Check(ctx context.Context) error {
	o := c.options
	if _, err := c.namedRoutes(); err != nil {
		return err
	}
	if o.CAFile != "" {
		if _, _, err := c.ca(ctx); err != nil {
			return err
		}
	}
	if len(o.Addresses) > 0 && (o.Insecure || (o.CAFile != "" && o.Token != "")) {
		return nil
	}
	_, err := c.cluster.api()
	return err
}

// Close ends the connection, if there is one.
func (c *Client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.current.close()
	c.current = nil
}

// Inspect runs f with a client of one replica. The timeout starts once that replica
// is found. If it fails to answer, the next call picks one afresh.
func (c *Client) Inspect(ctx context.Context, timeout time.Duration, f func(context.Context, pb.InspectClient) error) error {
	l, err := c.link(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err = f(ctx, pb.NewInspectClient(l.conn)); err != nil && l.silent.Load() {
		return status.Errorf(codes.Unavailable, "%s has stopped answering", l.name)
	}
	if code := status.Code(err); code == codes.Unavailable || code == codes.DeadlineExceeded {
		c.abandon(l)
	}
	return err
}

func (c *Client) link(ctx context.Context) (*link, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current != nil {
		return c.current, nil
	}
	var err error
	if c.current, err = c.choose(ctx); err == nil {
		go c.abandonOnceSilent(context.WithoutCancel(ctx), c.current)
	}
	return c.current, err
}

func (c *Client) choose(ctx context.Context) (*link, error) {
	routes, err := c.namedRoutes()
	if len(c.options.Addresses) == 0 {
		routes, err = c.cluster.routes(ctx)
	}
	if err != nil {
		return nil, err
	}
	// They are fetched for each choice of a replica, since CAs are replaced.
	credentials, err := c.credentials(ctx)
	if err != nil {
		return nil, err
	}
	l, err := race(ctx, routes, credentials)
	if !errors.Is(err, ErrNoReplica) || len(c.options.Addresses) > 0 {
		return l, err
	}
	// The slices may list only replicas that are gone. If the pods cannot be read,
	// the error to show is still that of the routes.
	further, _ := c.cluster.podRoutes(ctx)
	further = slices.DeleteFunc(further, func(r route) bool { return slices.ContainsFunc(routes, r.same) })
	if len(further) == 0 {
		return nil, err
	}
	return race(ctx, further, credentials)
}

// abandonOnceSilent ends the calls to a replica that has frozen or been cut off,
// which a long call could not tell from one that has nothing to say yet.
func (c *Client) abandonOnceSilent(ctx context.Context, l *link) {
	for l.conn.GetState() != connectivity.Shutdown {
		time.Sleep(healthCheckPeriod)
		limited, cancel := context.WithTimeout(ctx, healthCheckTimeout)
		_, err := healthpb.NewHealthClient(l.conn).Check(limited, &healthpb.HealthCheckRequest{})
		cancel()
		if status.Code(err) == codes.DeadlineExceeded {
			l.silent.Store(true)
			c.abandon(l)
		}
	}
}

func (c *Client) abandon(l *link) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current == l {
		l.close()
		c.current = nil
	}
}

// route is one way to one replica.
type route struct {
	name               string
	grpcPort, httpPort uint16
	dial               func(ctx context.Context, port uint16) (net.Conn, error)
	forwarded          bool
}

func (r route) same(other route) bool { return r.name == other.name }

func directRoute(host string, grpcPort, httpPort uint16) route {
	address := func(port uint16) string { return net.JoinHostPort(host, strconv.Itoa(int(port))) }
	return route{
		name: address(grpcPort), grpcPort: grpcPort, httpPort: httpPort,
		dial: func(ctx context.Context, port uint16) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address(port))
		},
	}
}

func (c *Client) namedRoutes() (routes []route, _ error) {
	for _, address := range c.options.Addresses {
		host, portText, splitErr := net.SplitHostPort(address)
		port, portErr := strconv.ParseUint(portText, 10, 16)
		if splitErr != nil || portErr != nil {
			return nil, fmt.Errorf("--control-plane has %q, which is not HOST:PORT (the usual port is %d)", address, DefaultGRPCPort)
		}
		routes = append(routes, directRoute(host, uint16(port), cmp.Or(c.options.HTTPPort, DefaultHTTPPort)))
	}
	return routes, nil
}
