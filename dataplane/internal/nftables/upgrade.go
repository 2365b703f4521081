package nftables

import (
	"encoding/binary"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// The first release has affinity IDs in the rules of chains named "JOB/namespace/name/port",
// and its clients in a set of another type. This file carries both over. The rest
// of its layout needs no code: to a read-back it is drift like any other.
const (
	formerClients = "affinity"
	// maxFormerClients bounds the time that the copy takes, which grows with the square of their number.
	maxFormerClients = 100_000
)

// affinityInChains returns the IDs that such chains have.
func (r reader) affinityInChains(chains []string, services map[state.Name]*state.Service) (map[state.Name]*affinity, error) {
	found := map[state.Name]*affinity{}
	for _, chain := range chains {
		parts := append(strings.Split(chain, "/"), "", "", "")
		service := services[state.NewName(parts[1], parts[2])]
		if service == nil || service.Affinity == 0 {
			continue
		}
		rules, err := r.kernelRules(chain)
		if err != nil {
			return nil, err
		}
		if found[service.Name] == nil {
			found[service.Name] = newAffinity()
		}
		for _, port := range service.Ports {
			for rule := range rules.Values() {
				if endpoint, id := parseAffinityRule(rule); port.Name == parts[3] {
					found[service.Name].ids[affinityTarget{port.Name, port.Protocol, endpoint}] = id
				}
			}
		}
	}
	return found, nil
}

// parseAffinityRule returns the endpoint that a rule sends to, and its affinity ID.
func parseAffinityRule(rule nfnetlink.Attrs) (endpoint netip.AddrPort, id affinityID) {
	var addr netip.Addr
	for item := range rule.Values() {
		arguments := item.Get(unix.NFTA_EXPR_DATA)
		switch item.Get(unix.NFTA_EXPR_NAME).Text() {
		case "numgen":
			id = affinityID(arguments.Get(unix.NFTA_NG_OFFSET).Uint32())
		case "immediate":
			if value := arguments.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VALUE); len(value) == 2 {
				endpoint = netip.AddrPortFrom(addr, binary.BigEndian.Uint16(value))
			} else {
				addr, _ = netip.AddrFromSlice(value)
			}
		}
	}
	return endpoint, id
}

// copyFormerClients gives each client the time that it has left. The keys have the same bytes in both sets.
func (w *writer) copyFormerClients() error {
	r, err := openReader(w.family)
	if err != nil {
		return err
	}
	defer r.Close()
	copied, keySize := 0, int(clients.spec(w.family).keySize)
	err = r.Dump(unix.NFT_MSG_GETSETELEM, request(unix.NFTA_SET_ELEM_LIST_SET, formerClients), func(a nfnetlink.Attrs) {
		for item := range a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).Values() {
			k, left := item.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE), item.Get(unix.NFTA_SET_ELEM_EXPIRATION)
			if len(k) == keySize && len(left) == 8 && binary.BigEndian.Uint64(left) > 0 {
				w.makeRoom(elementRoom)
				entry := w.beginElement(unix.NFT_MSG_NEWSETELEM, element{clients, key(k)}, "")
				w.Bytes(unix.NFTA_SET_ELEM_TIMEOUT, left)
				w.End(entry, w.list)
				copied++
			}
		}
		if copied >= maxFormerClients {
			r.Close() // nothing else stops a dump
		}
	})
	if copied >= maxFormerClients {
		return nil
	}
	return err
}
