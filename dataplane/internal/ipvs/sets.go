package ipvs

import (
	"net/netip"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// role is what one of our ipsets is for. Sets gain entries in this order and
// lose them in the reverse, so a frontend is never restricted without its ranges.
type role uint8

const (
	ownServers   role = iota // the virtual servers that we own
	ownAddresses             // the addresses on the link that we own
	admitted                 // a restricted frontend, with a range that may reach it
	restricted               // frontends with source ranges
	clusterIPs               // ClusterIP frontends
	masqueraded              // external frontends under the Cluster policy
	remote                   // those under the Local policy that have only other nodes' endpoints
	hairpins                 // a local endpoint, with its own address as the source
	healthPorts              // health-check node ports
	serving                  // frontends whose server and address are in place
	roleCount
)

var roles = [roleCount]struct {
	name string
	kind ipset.Type
}{
	ownServers:   {"SERVERS", ipset.Sockets},
	ownAddresses: {"ADDRESSES", ipset.Addrs},
	admitted:     {"ADMITTED", ipset.SocketNets},
	restricted:   {"RESTRICTED", ipset.Sockets},
	clusterIPs:   {"CLUSTER-IPS", ipset.Sockets},
	masqueraded:  {"MASQUERADED", ipset.Sockets},
	remote:       {"REMOTE", ipset.Sockets},
	hairpins:     {"HAIRPINS", ipset.SocketAddrs},
	healthPorts:  {"HEALTH-PORTS", ipset.Ports},
	serving:      {"SERVING", ipset.Sockets},
}

// setPrefixes start the names of our ipsets, which both families share.
var setPrefixes = [...]string{state.IPv4: "SWYV4-", state.IPv6: "SWYV6-"}

func (r role) in(family state.Family) ipset.Set {
	return ipset.Set{Name: setPrefixes[family] + roles[r].name, Type: roles[r].kind, Family: family}
}

// member is one entry of one of our ipsets.
type member struct {
	role  role
	entry ipset.Entry
}

func socketEntry(socket state.Socket) ipset.Entry { return ipset.Entry{Socket: socket} }

func addrEntry(addr netip.Addr) ipset.Entry { return socketEntry(state.Socket{Addr: addr}) }
