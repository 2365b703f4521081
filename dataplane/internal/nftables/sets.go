package nftables

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// set is one of the table's sets and maps, which all Services share. Their number
// is fixed, because the kernel finds a set by searching a list.
//
// A large write takes several transactions. Elements are added in the order below
// and deleted in reverse, so a frontend never leads to an element that is missing.
type set uint8

const (
	// affinity is filled by packets, and the agent never reads or writes its elements.
	// It is first in the kernel's list because loading each affinity rule searches for it.
	affinity set = iota
	hairpins
	firewalls
	localEndpoints
	nodePortLocalEndpoints
	// endpoints and nodePortEndpoints are each the first of their shards.
	endpoints
	nodePortEndpoints set = iota + addressShards - 1
	detours           set = iota + addressShards + nodePortShards - 2
	localDetours
	nodePortDetours
	nodePortLocalDetours
	noEndpoints
	nodePortNoEndpoints
	localPolicy
	nodePortLocalPolicy
	internalFrontends
	externalFrontends
	nodePortFrontends
	nodePortAddrs
	clusterIPs
	setCount
)

// The maps that grow with the cluster are sharded by the last bits of the frontend's
// address or port. The kernel begins each 32 KB of a dump by walking past all that it
// has already sent, so reading one map of 100,000 elements takes over a second.
const (
	addressShards  = 16
	nodePortShards = 4
)

// field is one part of a key.
type field uint8

const (
	sourceAddr field = iota
	destAddr
	protocol
	destPort
	// number is drawn at random, or fixed by the rule. It is in host order.
	number
)

// valueKind is what a set's keys lead to.
type valueKind uint8

const (
	// aComment is shown to people and means nothing to packets.
	aComment valueKind = iota
	aChain
	anEndpoint
)

var (
	addressKey      = []field{destAddr, protocol, destPort}
	addressSlotKey  = []field{destAddr, protocol, destPort, number}
	nodePortKey     = []field{protocol, destPort}
	nodePortSlotKey = []field{protocol, destPort, number}
	endpointFields  = []field{destAddr, destPort}
)

type definition struct {
	name  string
	key   []field
	holds valueKind
}

var sets = withShards([setCount]definition{
	firewalls:              {"firewalls", addressKey, aChain},
	hairpins:               {"hairpins", []field{sourceAddr, destAddr}, aComment},
	endpoints:              {"endpoints", addressSlotKey, anEndpoint},
	localEndpoints:         {"local-endpoints", addressSlotKey, anEndpoint},
	nodePortEndpoints:      {"nodeport-endpoints", nodePortSlotKey, anEndpoint},
	nodePortLocalEndpoints: {"nodeport-local-endpoints", nodePortSlotKey, anEndpoint},
	detours:                {"detours", addressKey, aChain},
	localDetours:           {"local-detours", addressKey, aChain},
	nodePortDetours:        {"nodeport-detours", nodePortKey, aChain},
	nodePortLocalDetours:   {"nodeport-local-detours", nodePortKey, aChain},
	noEndpoints:            {"no-endpoints", addressKey, aComment},
	nodePortNoEndpoints:    {"nodeport-no-endpoints", nodePortKey, aComment},
	localPolicy:            {"local-policy", addressKey, aComment},
	nodePortLocalPolicy:    {"nodeport-local-policy", nodePortKey, aComment},
	internalFrontends:      {"internal-frontends", addressKey, aComment},
	externalFrontends:      {"external-frontends", addressKey, aComment},
	nodePortFrontends:      {"nodeport-frontends", nodePortKey, aComment},
	nodePortAddrs:          {"nodeport-addresses", []field{destAddr}, aComment},
	clusterIPs:             {"cluster-ips", []field{destAddr}, aComment},
	affinity:               {"affinity", []field{sourceAddr, number}, aComment},
})

func withShards(all [setCount]definition) [setCount]definition {
	for first, shards := range map[set]set{endpoints: addressShards, nodePortEndpoints: nodePortShards} {
		whole := all[first]
		for i := range shards {
			all[first+i] = definition{fmt.Sprint(whole.name, "-", uint8(i)), whole.key, whole.holds}
		}
	}
	return all
}

// affinityLimit bounds the pairs of client and endpoint that are remembered.
// Past it, new clients are served without affinity.
const affinityLimit = 1 << 20

func (s set) String() string {
	if sets[s].holds == aComment {
		return "set " + sets[s].name
	}
	return "map " + sets[s].name
}

// setSpec is the properties of a set that our rules depend on.
type setSpec struct {
	flags, keySize, dataType, dataSize, limit uint32
}

func (s set) spec(family state.Family) setSpec {
	keySize := sizeOf(sets[s].key, family)
	switch {
	case s == affinity:
		return setSpec{keySize: keySize, flags: unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL, limit: affinityLimit}
	case sets[s].holds == aChain:
		return setSpec{keySize: keySize, flags: unix.NFT_SET_MAP, dataType: unix.NFT_DATA_VERDICT}
	case sets[s].holds == anEndpoint:
		return setSpec{keySize: keySize, flags: unix.NFT_SET_MAP, dataType: typeOf(endpointFields, family), dataSize: sizeOf(endpointFields, family)}
	}
	return setSpec{keySize: keySize}
}

// size returns the bytes that a field takes in a key, padding included.
func (f field) size(family state.Family) uint32 {
	if f <= destAddr && family == state.IPv6 {
		return 16
	}
	return 4
}

func sizeOf(fields []field, family state.Family) (size uint32) {
	for _, f := range fields {
		size += f.size(family)
	}
	return size
}

// element is a key in a set. Fields that the key lacks are zero, and a missing address
// is the unspecified one. In a map of endpoints it stands for all of a frontend's slots.
type element struct {
	state.Socket
	set set
}

func addrElement(s set, addr netip.Addr) element { return element{state.Socket{Addr: addr}, s} }

func (e element) String() string {
	var parts []string
	for _, f := range sets[e.set].key {
		parts = append(parts, [...]string{e.Addr.String(), e.Addr.String(), e.Protocol.String(), fmt.Sprint(e.Port), "*"}[f])
	}
	return fmt.Sprintf("%s element { %s }", e.set, strings.Join(parts, " . "))
}

// appendFields writes a key, or an endpoint, as the kernel holds it.
func appendFields(data []byte, fields []field, socket state.Socket, slot uint32) []byte {
	for _, f := range fields {
		switch f {
		case sourceAddr, destAddr:
			if raw := socket.Addr.As16(); socket.Addr.Is4() {
				data = append(data, raw[12:]...)
			} else {
				data = append(data, raw[:]...)
			}
		case protocol:
			data = append(data, byte(socket.Protocol), 0, 0, 0)
		case destPort:
			data = append(data, byte(socket.Port>>8), byte(socket.Port), 0, 0)
		case number:
			data = binary.NativeEndian.AppendUint32(data, slot)
		}
	}
	return data
}

// maxKeySize is the size of an IPv6 hairpin's key.
const maxKeySize = 32

// parseFields is the inverse of appendFields. It fails for bytes that we never write.
func parseFields(data []byte, fields []field, family state.Family) (socket state.Socket, slot uint32, ok bool) {
	if len(data) != int(sizeOf(fields, family)) {
		return socket, 0, false
	}
	socket.Addr = family.Unspecified()
	rest := data
	for _, f := range fields {
		switch f {
		case sourceAddr, destAddr:
			socket.Addr, _ = netip.AddrFromSlice(rest[:f.size(family)])
		case protocol:
			socket.Protocol = state.Protocol(rest[0])
		case destPort:
			socket.Port = binary.BigEndian.Uint16(rest)
		case number:
			slot = binary.NativeEndian.Uint32(rest)
		}
		rest = rest[f.size(family):]
	}
	return socket, slot, bytes.Equal(data, appendFields(make([]byte, 0, maxKeySize), fields, socket, slot))
}
