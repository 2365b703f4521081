//go:build integration && fullkernel

package faults

import (
	"errors"

	"github.com/moby/ipvs"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

func init() {
	damages["ipvs"] = []damage{
		{"FlushEverything", "flush", func(s *stage) {
			s.editIPVS((*ipvs.Handle).Flush)
			script(flushIPTables + "; ipset destroy; ip link delete kube-ipvs0")(s)
		}},
		{"FlushServers", "flush", func(s *stage) { s.editIPVS((*ipvs.Handle).Flush) }},
		{"DeleteOneDestination", "audit", func(s *stage) { s.editIPVS(s.deleteDestinationOfWeb) }},
	}
}

func (s *stage) editIPVS(edit func(*ipvs.Handle) error) {
	s.t.Helper()
	s.must(s.node.Net.Do(func() error {
		handle, err := ipvs.New("")
		if err != nil {
			return err
		}
		defer handle.Close()
		return edit(handle)
	}))
}

func (s *stage) deleteDestinationOfWeb(handle *ipvs.Handle) error {
	servers, err := handle.GetServices()
	for _, server := range servers {
		if server.Address.String() == s.web.Target(lab.IPv4).Address.Addr().String() {
			destinations, err := handle.GetDestinations(server)
			if err != nil {
				return err
			}
			return handle.DelDestination(server, destinations[0])
		}
	}
	return errors.Join(err, errors.New("web has no virtual server"))
}
