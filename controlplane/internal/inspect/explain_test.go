package inspect

import (
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// FuzzMatchAddress checks that the address given to explain picks the frontends that it names, and no others.
func FuzzMatchAddress(f *testing.F) {
	for _, seed := range []string{"10.96.0.1:80", "[::ffff:10.96.0.1]:80", ":30080", "10.0.0.5:30080", "127.0.0.1:30080", "10.96.0.1:30080", ":95616", "web", "10.96.0.1", "::1"} {
		f.Add(seed)
	}
	node := &objects.Node{AllAddrs: []netip.Addr{netip.MustParseAddr("10.0.0.5")}}
	clusterIP := state.Frontend{Kind: state.ClusterIP, Socket: state.Socket{Addr: netip.MustParseAddr("10.96.0.1"), Port: 80}}
	nodePort := state.Frontend{Kind: state.NodePort, Socket: state.Socket{Addr: netip.IPv4Unspecified(), Port: 30080}}
	f.Fuzz(func(t *testing.T, address string) {
		parsed, err := parseAddress(address)
		matches := parsed.frontends([]*objects.Node{node})
		if err != nil {
			if status.Code(err) != codes.InvalidArgument {
				t.Fatal(err)
			}
			return
		}
		if bare, err := netip.ParseAddr(strings.Trim(address, "[]")); err == nil {
			if bare = bare.Unmap(); matches(clusterIP) != (bare == clusterIP.Addr) || (matches(nodePort) && !bare.IsUnspecified()) {
				t.Fatal("an IP alone matches other frontends than those that have it")
			}
			return
		}
		colon := strings.LastIndex(address, ":")
		port, _ := strconv.Atoi(address[colon+1:])
		host, _ := netip.ParseAddr(strings.Trim(address[:colon], "[]"))
		host = host.Unmap()
		onNode := colon == 0 || host == node.AllAddrs[0] || (host.Is4() && (host.IsLoopback() || host.IsUnspecified()))
		if matches(clusterIP) != (host == clusterIP.Addr && port == 80) || matches(nodePort) != (onNode && port == 30080) {
			t.Fatalf("it matches the ClusterIP: %t, and the NodePort: %t", matches(clusterIP), matches(nodePort))
		}
	})
}
