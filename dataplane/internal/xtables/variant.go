package xtables

import (
	"bytes"
	"context"
	"fmt"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Variant is the kernel interface behind the iptables programs. Rules in one
// are invisible to the other.
type Variant string

const (
	// Auto follows the kubelet, and failing that the plain iptables on PATH.
	Auto   Variant = "auto"
	NFT    Variant = "nft"
	Legacy Variant = "legacy"
)

var plainNames = [...]string{state.IPv4: "iptables", state.IPv6: "ip6tables"}

// choose returns the name of the program to run, and its variant.
func choose(ctx context.Context, family state.Family, want Variant) (string, Variant, error) {
	if want == Auto {
		want = kubeletVariant()
	}
	plain := plainNames[family]
	names := []string{plain}
	if want != Auto {
		names = append(names, plain+"-"+string(want))
	}
	for _, name := range names {
		version, err := run(ctx, nil, name, "--version")
		if err != nil {
			continue
		}
		variant := Legacy
		if bytes.Contains(version, []byte("nf_tables")) {
			variant = NFT
		}
		if want == Auto || want == variant {
			return name, variant, nil
		}
	}
	return "", "", fmt.Errorf("%s %w", names[len(names)-1], ErrMissing)
}

// kubeletVariant looks for the chains that the kubelet makes to show which
// variant the host uses. It returns Auto if there are none.
func kubeletVariant() Variant {
	for _, variant := range []Variant{NFT, Legacy} {
		for _, family := range state.Families {
			for _, name := range []string{"KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY"} {
				if found, _ := HasChain(family, variant, Chain{Mangle, name}); found {
					return variant
				}
			}
		}
	}
	return Auto
}
