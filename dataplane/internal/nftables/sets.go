package nftables

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// set is one of the table's sets and maps, which all Services share. Their number
// is fixed, because the kernel finds a set by searching a list.
type set struct {
	name  string
	key   []field
	holds valueKind
	// lingers puts deletions in a later transaction than additions. A packet that
	// meets a commit could otherwise miss both an element and its successor.
	lingers bool
	// timed says that packets fill it, with elements that expire.
	timed bool
	// index is set for a map that is too large to list. It names the frontends that have slots there.
	index *set
}

// valueKind is what a set's keys lead to.
type valueKind uint8

const (
	// aComment is shown to people and means nothing to packets.
	aComment valueKind = iota
	aChain
	aPriority
	anEndpoint
)

var (
	addressKey  = []field{destAddr, protocol, destPort}
	nodePortKey = []field{protocol, destPort}
)

var (
	// clients is filled by packets. It has "client address . affinity ID", with a timeout.
	clients           = &set{name: "clients", key: []field{sourceAddr, priority}, timed: true}
	affinityEndpoints = &set{name: "affinity-endpoints", key: []field{protocol, priority}, holds: anEndpoint}
	hairpins          = &set{name: "hairpins", key: []field{sourceAddr, destAddr}}
	// admitted has a frontend, and then the first and last address of a range.
	admitted          = &set{name: "admitted", key: slices.Concat(addressKey, []field{sourceAddr, sourceAddr}), lingers: true}
	restricted        = &set{name: "restricted", key: addressKey}
	nodePortAddrs     = &set{name: "nodeport-addresses", key: []field{destAddr}}
	internalFrontends = &set{name: "internal-frontends", key: addressKey}
	clusterIPs        = &set{name: "cluster-ips", key: []field{destAddr}}
)

// A large write takes several transactions. Elements are added in the order of sets
// and deleted in reverse, so a frontend never leads to an element that is missing.
var (
	innerSets = slices.Concat([]*set{hairpins, admitted, restricted, affinityEndpoints, nodePortAddrs}, addressClass.innerSets(), nodePortClass.innerSets())
	// frontendSets are where a packet first meets a Service.
	frontendSets = []*set{internalFrontends, addressClass.frontends, nodePortClass.frontends, clusterIPs}
	// sets has all but the timed ones, whose elements the agent does not keep.
	sets = slices.Concat(innerSets, frontendSets)
)

// clientLimit bounds the pairs of client and endpoint that are remembered.
// Past it, new clients are served without affinity.
const clientLimit = 1 << 20

func (s *set) String() string {
	if s.holds == aComment {
		return "set " + s.name
	}
	return "map " + s.name
}

// hasSlots reports whether the set's elements are frontends' lists of endpoints (slots.go).
func (s *set) hasSlots() bool { return s.holds == anEndpoint && s.key[len(s.key)-1] == number }

// setSpec is the properties of a set that our rules depend on.
type setSpec struct {
	flags, keySize, dataType, dataSize, limit uint32
}

func (s *set) spec(family state.Family) setSpec {
	keySize := sizeOf(s.key, family)
	switch data := s.holds.fields(); {
	case s.timed:
		return setSpec{keySize: keySize, flags: unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL, limit: clientLimit}
	case s.holds == aChain:
		return setSpec{keySize: keySize, flags: unix.NFT_SET_MAP, dataType: unix.NFT_DATA_VERDICT}
	case data != nil:
		return setSpec{keySize: keySize, flags: unix.NFT_SET_MAP, dataType: typeOf(data, family), dataSize: sizeOf(data, family)}
	}
	return setSpec{keySize: keySize}
}

// fields returns nil for a value that is text.
func (v valueKind) fields() []field {
	return [...][]field{aPriority: {priority}, anEndpoint: {destAddr, destPort}}[v]
}
