// Package xtables keeps a set of iptables chains in the kernel, through the
// host's iptables programs. It knows rules only as text, and touches only the
// chains with its caller's prefix and the jumps to them.
package xtables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/coreos/go-iptables/iptables"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// lockWaitSeconds is how long a program waits for the xtables lock.
const lockWaitSeconds = 5

// hugePages has glibc's allocator use huge pages. iptables-legacy builds the whole
// table in fresh memory for any change, and a fifth of its time goes on page faults.
const hugePages = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216"

// ErrMissing means that the host lacks one of the programs.
var ErrMissing = errors.New("is missing: install iptables 1.8.4 or newer")

// ErrBusy means that another program held the xtables lock for too long.
var ErrBusy = errors.New("another program holds the xtables lock")

// Program is the iptables, iptables-save and iptables-restore of one family
// and variant.
type Program struct {
	family   state.Family
	variant  Variant
	name     string // such as ip6tables-legacy
	commands *iptables.IPTables
}

// Open finds the programs. It changes nothing in the kernel.
func Open(ctx context.Context, family state.Family, variant Variant) (*Program, error) {
	name, variant, err := choose(ctx, family, variant)
	if err != nil {
		return nil, err
	}
	for _, suffix := range []string{"-save", "-restore"} {
		if _, err := exec.LookPath(name + suffix); err != nil {
			return nil, fmt.Errorf("%s %w", name+suffix, ErrMissing)
		}
	}
	protocol := [...]iptables.Protocol{state.IPv4: iptables.ProtocolIPv4, state.IPv6: iptables.ProtocolIPv6}[family]
	commands, err := iptables.New(iptables.IPFamily(protocol), iptables.Path(name), iptables.Timeout(lockWaitSeconds))
	if err != nil {
		return nil, fmt.Errorf("running %s: %w", name, err)
	}
	return &Program{family: family, variant: variant, name: name, commands: commands}, nil
}

// Variant returns NFT or Legacy.
func (p *Program) Variant() Variant { return p.variant }

// Check fails unless the kernel has the nat and filter tables and any others
// given, and this process may use them.
func (p *Program) Check(others ...Table) error {
	for _, table := range append(Tables[:], others...) {
		_, err := p.commands.List(string(table), "OUTPUT")
		switch {
		case err == nil || madeByNFT(err):
		case strings.Contains(err.Error(), "xtables lock"):
			return fmt.Errorf("%s: %w", p.name, ErrBusy)
		default:
			return fmt.Errorf("%s cannot use the %s table (the agent needs CAP_NET_ADMIN, and the kernel %s NAT): %w",
				p.name, table, p.family, err)
		}
	}
	return nil
}

// madeByNFT reports whether a listing failed on a rule that only nft can express.
func madeByNFT(err error) bool {
	return strings.Contains(err.Error(), "is incompatible") || strings.Contains(err.Error(), "Parsing nftables rule failed")
}

// Targets returns what each rule of a chain jumps to, or "" for one that does not.
func (p *Program) Targets(ctx context.Context, chain Chain) (targets []string, _ error) {
	rules, err := p.rulesOf(ctx, []Chain{chain})
	for _, rule := range rules[chain] {
		targets = append(targets, jumpTarget(rule))
	}
	return targets, err
}

// restore runs a script of iptables-restore, leaving other chains alone, and
// returns what it printed.
func (p *Program) restore(ctx context.Context, script []byte) ([]byte, error) {
	return run(ctx, script, p.name+"-restore", "--noflush", fmt.Sprintf("--wait=%d", lockWaitSeconds))
}

func run(ctx context.Context, input []byte, name string, args ...string) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(input), &stdout, &stderr
	cmd.Env = append([]string{hugePages}, os.Environ()...) // a setting of the user's comes later, and wins
	// If the agent is killed, its write must not land on top of the next agent's.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.WaitDelay = time.Second
	err := cmd.Run()
	if _, exited := errors.AsType[*exec.ExitError](err); exited && stderr.Len() > 0 {
		return nil, fmt.Errorf("%s: %s", name, strings.Join(strings.Fields(stderr.String()), " "))
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return stdout.Bytes(), nil
}
