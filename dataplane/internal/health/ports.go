package health

import (
	"context"
	"encoding/json"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// BindRetry is how often a port that is taken is tried again.
const BindRetry = time.Second

// Ports serves the health-check node ports of one family, by which load
// balancers find the nodes that have a Service's endpoints.
type Ports struct {
	family        state.Family
	healthy       func() bool
	faultsChanged func()
	background    sync.WaitGroup // the servers, and a pending retry

	mu      sync.Mutex
	addrs   []netip.Addr
	ports   map[state.Name]*port
	unbound map[state.Name]error // nil until the first attempt
	retry   *time.Timer
}

type port struct {
	number    uint16
	endpoints atomic.Int64
	listeners []net.Listener
	stop      context.CancelFunc
}

// NewPorts returns a server of no ports. faultsChanged is called, with no lock
// held, when Faults has something new.
func NewPorts(family state.Family, healthy func() bool, faultsChanged func()) *Ports {
	return &Ports{family: family, healthy: healthy, faultsChanged: faultsChanged, ports: map[state.Name]*port{}, unbound: map[state.Name]error{}}
}

// Update takes in the node, and Services as they now are in the kernel. A nil one is gone.
func (p *Ports) Update(node backend.Node, services map[state.Name]*state.Service) {
	addrs := node.NodePortAddrs
	if node.NodePortsEverywhere {
		addrs = []netip.Addr{p.family.Unspecified()}
	} else if node.NodePortsOnLoopback {
		addrs = append(slices.Clone(addrs), netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	}
	p.edit(false, func() (faultsGone bool) {
		if !slices.Equal(p.addrs, addrs) {
			p.addrs = addrs
			for name, existing := range p.ports {
				existing.release()
				if _, waiting := p.unbound[name]; !waiting {
					p.unbound[name] = nil
				}
			}
		}
		for name, service := range services {
			existing := p.ports[name]
			if existing != nil && (service == nil || service.HealthCheckPort != existing.number) {
				existing.release()
				faultsGone = faultsGone || p.unbound[name] != nil
				delete(p.ports, name)
				delete(p.unbound, name)
			}
			if service == nil || service.HealthCheckPort == 0 {
				continue
			}
			if p.ports[name] == nil {
				p.ports[name], p.unbound[name] = &port{number: service.HealthCheckPort}, nil
			}
			p.ports[name].endpoints.Store(int64(localReady(service)))
		}
		return faultsGone
	})
}

// edit runs change under the lock, and then binds the ports that are new, or
// with retrying all that are not bound.
func (p *Ports) edit(retrying bool, change func() (faultsChanged bool)) {
	p.mu.Lock()
	changed := change()
	for name, previous := range p.unbound {
		if previous != nil && !retrying {
			continue
		}
		err := p.bind(name, p.ports[name])
		changed = changed || (err == nil) != (previous == nil)
		p.unbound[name] = err
		if err == nil {
			delete(p.unbound, name)
		}
	}
	if len(p.unbound) > 0 && p.retry == nil {
		p.background.Add(1)
		p.retry = time.AfterFunc(BindRetry, func() {
			defer p.background.Done()
			p.edit(true, func() bool { p.retry = nil; return false })
		})
	}
	p.mu.Unlock()
	if changed {
		p.faultsChanged()
	}
}

// localReady counts the distinct addresses of a Service's ready endpoints on this node.
func localReady(service *state.Service) int {
	addrs := map[netip.Addr]bool{}
	for _, port := range service.Ports {
		for endpoint := range port.Local.All() {
			if !port.LocalDraining {
				addrs[endpoint.Addr()] = true
			}
		}
	}
	return len(addrs)
}

func (p *Ports) bind(name state.Name, port *port) error {
	for _, addr := range p.addrs {
		network := map[state.Family]string{state.IPv4: "tcp4", state.IPv6: "tcp6"}[state.FamilyOf(addr)]
		listener, err := net.Listen(network, netip.AddrPortFrom(addr, port.number).String())
		if err != nil {
			port.release()
			return err
		}
		port.listeners = append(port.listeners, listener)
	}
	ctx, stop := context.WithCancel(context.Background())
	port.stop = stop
	handler := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		answerPort(w, name, port.endpoints.Load(), p.healthy())
	})
	for _, listener := range port.listeners {
		p.background.Go(func() { _ = program.ServeHTTP(ctx, listener, handler) })
	}
	return nil
}

// release frees the port at once, since another Service may be about to take it.
func (p *port) release() {
	if p.stop != nil {
		p.stop()
	}
	for _, listener := range p.listeners {
		_ = listener.Close()
	}
	p.listeners, p.stop = nil, nil
}

func answerPort(w http.ResponseWriter, name state.Name, endpoints int64, healthy bool) {
	var body struct {
		Service struct {
			Namespace string `json:"namespace"`
			Name      string `json:"name"`
		} `json:"service"`
		LocalEndpoints      int64 `json:"localEndpoints"`
		ServiceProxyHealthy bool  `json:"serviceProxyHealthy"`
	}
	body.Service.Namespace, body.Service.Name = name.Split()
	body.LocalEndpoints, body.ServiceProxyHealthy = endpoints, healthy
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.FormatInt(endpoints, 10))
	writeHeader(w, endpoints > 0 && healthy)
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "\t")
	_ = encoder.Encode(body)
}

// Faults returns why each port that is not bound could not be.
func (p *Ports) Faults() map[state.Name]error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.unbound)
}

// Close frees all ports, and waits for their servers to end.
func (p *Ports) Close() {
	defer p.background.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.retry != nil && p.retry.Stop() {
		p.background.Done()
	}
	for _, port := range p.ports {
		port.release()
	}
	clear(p.ports)
	clear(p.unbound)
}
