package objects

import (
	"net/netip"
	"strings"

	netutils "k8s.io/utils/net"
)

// ParseAddr is as lenient as the API server: leading zeros are decimal, and an
// IPv4-mapped address is IPv4. It rejects zones and the unspecified address.
func ParseAddr(text string) (_ netip.Addr, ok bool) {
	addr, err := netip.ParseAddr(text)
	if err != nil {
		addr, _ = netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	}
	addr = addr.Unmap()
	return addr, addr.IsValid() && addr.Zone() == "" && !addr.IsUnspecified()
}

// parsePrefix is as lenient as ParseAddr, trims spaces and clears host bits.
func parsePrefix(text string) (_ netip.Prefix, ok bool) {
	_, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text))
	if err != nil {
		return netip.Prefix{}, false
	}
	addr, _ := netip.AddrFromSlice(network.IP)
	ones, bits := network.Mask.Size()
	addr = addr.Unmap()
	prefix := netip.PrefixFrom(addr, ones-(bits-addr.BitLen()))
	return prefix, prefix.IsValid()
}

func parsePrefixes(texts []string) (prefixes []netip.Prefix) {
	for _, text := range texts {
		if prefix, ok := parsePrefix(text); ok {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}
