package membership

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
)

// Self is what a replica knows of where it runs.
type Self struct {
	// GRPC is the socket that it listens on, whose address may be a wildcard.
	GRPC     netip.AddrPort
	HTTPPort uint16
	// Pod and Node are empty if they are not known.
	Pod, Node string
	// APIServer is HOST:PORT, or empty if it is not known.
	APIServer string
}

// address returns the address at which other machines should dial this replica.
func (s Self) address(ctx context.Context) (netip.Addr, error) {
	if listening := s.GRPC.Addr().Unmap(); !listening.IsUnspecified() {
		return listening, nil
	}
	// On a machine with several networks, nodes share the one that leads to the
	// API server. Connecting a UDP socket picks a route and sends nothing.
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if conn, err := new(net.Dialer).DialContext(ctx, "udp", s.APIServer); err == nil {
		defer conn.Close()
		if source := Socket(conn.LocalAddr()).Addr(); source.IsGlobalUnicast() {
			return source, nil
		}
	}
	ip, err := utilnet.ChooseHostInterface()
	if err != nil {
		return netip.Addr{}, fmt.Errorf("choosing this machine's address (put one in --listen): %w", err)
	}
	address, _ := netip.AddrFromSlice(ip)
	return address.Unmap(), nil
}

// Socket returns an address and port, or the zero value if the network is not IP.
func Socket(address net.Addr) netip.AddrPort {
	socket, _ := netip.ParseAddrPort(address.String())
	return socket
}

// Addresses returns every address at which a listener on this machine answers.
func Addresses(listener netip.AddrPort) (all []netip.Addr) {
	if listening := listener.Addr().Unmap(); !listening.IsUnspecified() {
		return []netip.Addr{listening}
	}
	own, _ := net.InterfaceAddrs()
	for _, address := range own {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			all = append(all, prefix.Addr())
		}
	}
	return all
}

// isAmong reports whether one of the entries stands for this replica.
func (s Self) isAmong(entries []entry) bool {
	if s.Node != "" && slices.ContainsFunc(entries, func(e entry) bool { return e.node == s.Node }) {
		return true
	}
	own := Addresses(s.GRPC)
	return slices.ContainsFunc(entries, func(e entry) bool { return slices.Contains(own, e.socket.Addr()) })
}

func (s Self) endpoint(namespace string, address netip.Addr) discoveryv1.Endpoint {
	endpoint := discoveryv1.Endpoint{Addresses: []string{address.String()}, Conditions: discoveryv1.EndpointConditions{Ready: new(true)}}
	if s.Node != "" {
		endpoint.NodeName = &s.Node
	}
	if s.Pod != "" {
		endpoint.TargetRef = &corev1.ObjectReference{Kind: "Pod", Namespace: namespace, Name: s.Pod}
	}
	return endpoint
}

func (s Self) ports() []discoveryv1.EndpointPort {
	return []discoveryv1.EndpointPort{
		{Name: new(grpcPortName), Protocol: new(corev1.ProtocolTCP), Port: new(int32(s.GRPC.Port()))},
		{Name: new("http"), Protocol: new(corev1.ProtocolTCP), Port: new(int32(s.HTTPPort))},
	}
}
