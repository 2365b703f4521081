package takeover

import (
	"bytes"
	"context"
	"net/netip"
)

// Sighting is what kube-proxy's two ports show at one moment.
type Sighting struct {
	Running bool
	// These say that a program which is neither kube-proxy nor an agent answers there.
	HealthPortTaken, MetricsPortTaken bool
}

// Look asks kube-proxy's ports, for an agent that has no Monitor or wants a fresh answer.
func Look(ctx context.Context, addresses Addresses, nodeIPs []netip.Addr) Sighting {
	o := observation{health: healthServer.probe(ctx, addresses.Health), metrics: metricsServer.probe(ctx, addresses.Metrics, nodeIPs...)}
	return Sighting{Running: o.found(kubeProxy), HealthPortTaken: o.health.configured == foreign, MetricsPortTaken: o.metrics.configured == foreign}
}

// HealthCheckPortTaken reports whether a program that is neither proxy listens on a Service's health-check node port.
func HealthCheckPortTaken(ctx context.Context, address netip.AddrPort) bool {
	held, body := get(ctx, "http://"+address.String()+"/")
	return held == silent || (held == foreign && !bytes.Contains(body, []byte(`"localEndpoints"`)))
}
