package xtables

import (
	"fmt"
	"net"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Drain is the rules of a backend.Drain. All are empty if there is no hook.
type Drain struct {
	// Jump goes into a nat chain that the node's own packets pass, and Input into filter's INPUT.
	Jump, Input Rules
	Chains      map[Chain]Rules
}

// NewDrain returns the rules, with a chain whose name starts with prefix.
func NewDrain(family state.Family, prefix string, drain backend.Drain) Drain {
	if drain.Port == 0 {
		return Drain{}
	}
	chain, redirects := Chain{NAT, prefix + "DRAIN"}, Rules("")
	for _, pods := range drain.Pods {
		redirects += Rule("-d", pods.String(), "-j DNAT --to-destination", family.Loopback().String())
	}
	bits := family.Loopback().BitLen()
	list := fmt.Sprintf("--name %s --mask %s --rsource", chain.Name, net.IP(net.CIDRMask(bits, bits)))
	within := func(age time.Duration) string { return fmt.Sprintf("--rcheck --seconds %d %s", age/time.Second, list) }
	// By INPUT, a refusal has the pod's IP as its source again.
	refusal := fmt.Sprintf("-i lo -p tcp -m tcp --sport %d --tcp-flags RST RST", drain.Port)
	return Drain{
		Jump: Rule(fmt.Sprintf("-p tcp -m tcp --dport %d -m addrtype --src-type LOCAL -j %s", drain.Port, chain.Name)),
		Input: Rule(refusal, "-m recent !", within(backend.DrainRefusalMemory), "-m recent --set", list) +
			Rule(refusal, "-m recent", within(backend.DrainFallback), "-j DROP"),
		Chains: map[Chain]Rules{chain: redirects},
	}
}
