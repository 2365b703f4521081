package inspect

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// address is an IP, an IP and a port, or a NodePort alone. What it lacks is zero.
type address struct {
	ip   netip.Addr
	port uint16
}

func parseAddress(text string) (address, error) {
	if digits, bare := strings.CutPrefix(text, ":"); bare {
		if port, err := strconv.ParseUint(digits, 10, 16); err == nil && port != 0 {
			return address{port: uint16(port)}, nil
		}
	}
	if target, err := netip.ParseAddrPort(text); err == nil && target.Port() != 0 {
		return address{target.Addr().Unmap(), target.Port()}, nil
	}
	if ip, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
		return address{ip: ip.Unmap()}, nil
	}
	return address{}, status.Errorf(codes.InvalidArgument, "%.100q is neither IP:PORT, an IP nor :NODEPORT", text)
}

// frontends returns a test for those that the address stands for on some nodes.
func (a address) frontends(nodes []*objects.Node) func(state.Frontend) bool {
	onNode := a.ip.IsLoopback() || slices.ContainsFunc(nodes, func(n *objects.Node) bool { return n != nil && slices.Contains(n.AllAddrs, a.ip) })
	return func(f state.Frontend) bool {
		switch {
		case !a.ip.IsValid():
			return f.Kind == state.NodePort && f.Port == a.port
		case a.port == 0:
			return f.Addr == a.ip
		}
		return f.Port == a.port && (f.Addr == a.ip || (onNode && f.Addr == state.FamilyOf(a.ip).Unspecified()))
	}
}

// endpointTest picks endpoints, by their slices too.
type endpointTest struct {
	namespace string // empty for any
	port      uint16 // 0 for any
	matches   func(*objects.Endpoint) bool
}

func (a address) endpoints() endpointTest {
	return endpointTest{port: a.port, matches: func(e *objects.Endpoint) bool { return e.Addr == a.ip }}
}

// podEndpoints takes "" for any namespace.
func podEndpoints(namespace, pod string) endpointTest {
	return endpointTest{namespace: namespace, matches: func(e *objects.Endpoint) bool { return e.Pod == pod && pod != "" }}
}

func (t endpointTest) picks(target netip.AddrPort, e *objects.Endpoint) bool {
	return t.matches(e) && (t.port == 0 || t.port == target.Port())
}

// servicesWith returns the Services whose slices have such an endpoint, sorted.
func (s *Service) servicesWith(t endpointTest) (names []state.Name) {
	for _, slice := range s.Store.Slices() {
		if namespace, _ := slice.Name.Split(); t.namespace != "" && t.namespace != namespace {
			continue
		}
		hasPort := t.port == 0 || slices.ContainsFunc(slice.Ports, func(p objects.SlicePort) bool { return p.Port == t.port })
		for i := range slice.Endpoints {
			if hasPort && t.matches(&slice.Endpoints[i]) && s.Store.Service(slice.Service) != nil {
				names = append(names, slice.Service)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
