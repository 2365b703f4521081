// Package proxy starts the programs under test on lab hosts: Switchyard's
// control plane and agent, and the real kube-proxy. It knows them only by their
// command lines, and imports none of their code.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

// The ports that the programs listen on.
const (
	GRPCPort    = 10280
	HTTPPort    = 10281
	HealthPort  = 10256
	MetricsPort = 10249
	DrainPort   = 10283
)

// Mode is a proxy mode, with the two variants of iptables told apart.
type Mode string

// The modes. Those that are not named for a variant of iptables get iptables-nft.
const (
	IPTablesNFT    Mode = "iptables-nft"
	IPTablesLegacy Mode = "iptables-legacy"
	NFTables       Mode = "nftables"
	IPVS           Mode = "ipvs"
)

// Modes lists every mode.
var Modes = []Mode{IPTablesNFT, IPTablesLegacy, NFTables, IPVS}

// ProxyMode returns the value of --proxy-mode.
func (m Mode) ProxyMode() string {
	name, _, _ := strings.Cut(string(m), "-")
	return name
}

// ControlPlane is a running replica of the control plane.
type ControlPlane struct {
	*lab.Process
	// Address is the gRPC address, and URL the root of the HTTP server.
	Address, URL string
}

// StartControlPlane starts a replica, by default without TLS. The flags must name
// its source, by --kubeconfig or --manifests. It does not wait.
func StartControlPlane(host *lab.Host, flags ...string) (*ControlPlane, error) {
	program, err := lab.FindSwitchyardProgram("switchyard-controlplane")
	if err != nil {
		return nil, err
	}
	address, httpAddress := host.Addr(GRPCPort).String(), host.Addr(HTTPPort).String()
	process, err := host.Start(host.Command(program, append([]string{"--insecure", "--listen=" + address, "--http-listen=" + httpAddress}, flags...)...))
	if err != nil {
		return nil, err
	}
	return &ControlPlane{Process: process, Address: address, URL: "http://" + httpAddress}, nil
}

// AwaitReady waits until the replica serves.
func (c *ControlPlane) AwaitReady(ctx context.Context) error {
	return c.Await(ctx, func() error {
		_, err := c.Host.GetOK(ctx, c.URL+"/readyz")
		return err
	})
}

// StateDir returns where a node's agent keeps its checkpoint.
func StateDir(node *lab.Node) string { return filepath.Join(node.Dir, "switchyard") }

// StartAgent starts Switchyard's agent, by default without TLS. It does not wait.
func StartAgent(node *lab.Node, mode Mode, replicas []*ControlPlane, flags ...string) (*lab.Process, error) {
	program, err := lab.FindSwitchyardProgram("switchyard-agent")
	if err != nil {
		return nil, err
	}
	own := []string{"--insecure", "--state-dir=" + StateDir(node)}
	var addresses []string
	for _, replica := range replicas {
		addresses = append(addresses, replica.Address)
	}
	if len(addresses) > 0 {
		own = append(own, "--control-plane="+strings.Join(addresses, ","))
	}
	return start(node, mode, program, append(own, flags...))
}

// StartKubeProxy starts the real kube-proxy. It does not wait.
func StartKubeProxy(node *lab.Node, mode Mode, kubeconfig string, flags ...string) (*lab.Process, error) {
	program, err := lab.FindKubernetesProgram("kube-proxy")
	if err != nil {
		return nil, err
	}
	return start(node, mode, program, append([]string{"--kubeconfig=" + kubeconfig}, flags...))
}

func start(node *lab.Node, mode Mode, program string, flags []string) (*lab.Process, error) {
	if !slices.Contains(Modes, mode) {
		return nil, fmt.Errorf("unknown mode %q: want one of %v", mode, Modes)
	}
	variant := lab.NFT
	if mode == IPTablesLegacy {
		variant = lab.Legacy
	}
	// nftables mode uses iptables only to remove other modes' rules, and works without.
	if _, err := node.UseIPTables(variant); err != nil && (mode != NFTables || !errors.Is(err, exec.ErrNotFound)) {
		return nil, err
	}
	return node.Start(node.Command(program, append([]string{
		"--hostname-override=" + node.Name,
		"--proxy-mode=" + mode.ProxyMode(),
		// The size of the conntrack table is the whole machine's, not a namespace's.
		"--conntrack-max-per-core=0",
		"--conntrack-tcp-timeout-established=0",
		"--conntrack-tcp-timeout-close-wait=0",
	}, flags...)...))
}
