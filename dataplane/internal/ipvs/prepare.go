package ipvs

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"regexp"
	"slices"
	"time"

	moby "github.com/moby/ipvs"
	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

var schedulerName = regexp.MustCompile(`^[a-z0-9_]{1,15}$`)

// prepare checks the host, which loads kernel modules, and then sets sysctls and
// timeouts. Once it has run with full privileges, it works with a read-only /proc/sys.
func prepare(ctx context.Context, family state.Family, options Options, log *zap.Logger) (*kernel, *xtables.Program, error) {
	// The kernel takes "none" to mean a server that schedules nothing.
	if name := options.scheduler(); !schedulerName.MatchString(name) || name == "none" {
		return nil, nil, fmt.Errorf("%q is not the name of an IPVS scheduler: try rr, wrr, lc, wlc, sh or mh", name)
	}
	if !loaded() {
		// The kernel loads the other modules on demand, but not this one.
		_ = exec.CommandContext(ctx, "modprobe", "ip_vs").Run()
	}
	if !loaded() {
		return nil, nil, errors.New("this kernel has no IPVS: load the module ip_vs, or choose another --proxy-mode")
	}
	program, err := xtables.Open(ctx, family, options.Variant)
	if err != nil {
		return nil, nil, err
	}
	k, err := openKernel(family)
	if errors.Is(err, unix.EPERM) {
		return nil, nil, fmt.Errorf("IPVS mode needs CAP_NET_ADMIN: %w", err)
	} else if err != nil {
		return nil, nil, err
	}
	err = errors.Join(k.checkScheduler(options.scheduler()), k.checkDummyLinks(), k.checkSets(), checkRawSockets())
	if err == nil {
		err = program.Check(xtables.Mangle)
	}
	if err == nil {
		err = k.configure(options, log)
	}
	if err != nil {
		return nil, nil, errors.Join(err, k.close())
	}
	return k, program, nil
}

// checkScheduler asks for an IPv6 server with an invalid netmask. The kernel
// looks for the scheduler first, so its error answers without making anything.
func (k *kernel) checkScheduler(name string) error {
	probe := state.Socket{Addr: xtables.Blackhole(state.IPv6), Protocol: state.TCP, Port: 9}
	err := k.table.create(probe, serverConfig{scheduler: name})
	if errors.Is(err, unix.EAFNOSUPPORT) {
		if k.family == state.IPv6 {
			return errors.New("this kernel's IPVS has no IPv6 (CONFIG_IP_VS_IPV6)")
		}
		probe.Addr = xtables.Blackhole(state.IPv4)
		err = k.table.create(probe, serverConfig{scheduler: name})
	}
	switch {
	case err == nil || errors.Is(err, unix.EEXIST):
		return k.table.delete(probe)
	case errors.Is(err, unix.EINVAL):
		return nil
	case errors.Is(err, unix.ENOENT):
		return fmt.Errorf("this kernel has no IPVS scheduler %q: load the module ip_vs_%s, or choose another --ipvs-scheduler", name, name)
	}
	return fmt.Errorf("trying the IPVS scheduler %q: %w", name, err)
}

// checkDummyLinks asks for a link with an invalid hardware address, which only
// a kernel that has the driver gets as far as refusing.
func (k *kernel) checkDummyLinks() error {
	attributes := netlink.NewLinkAttrs()
	attributes.Name, attributes.HardwareAddr = linkName, make(net.HardwareAddr, 6)
	err := k.link.handle.LinkAdd(&netlink.Dummy{LinkAttrs: attributes})
	switch {
	case err == nil || errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.EEXIST):
		return nil
	case errors.Is(err, unix.EOPNOTSUPP):
		return errors.New("this kernel has no dummy links: load the module dummy")
	}
	return fmt.Errorf("trying a dummy link: %w", err)
}

func (k *kernel) checkSets() error {
	for r := range roleCount {
		if err := k.sets.Check(r.in(k.family)); err != nil {
			return err
		}
	}
	return nil
}

func checkRawSockets() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return fmt.Errorf("IPVS mode needs CAP_NET_RAW, because iptables finds ipsets through a raw socket: %w", err)
	}
	return unix.Close(socket)
}

func (k *kernel) configure(options Options, log *zap.Logger) error {
	for sysctl, value := range sysctls(host.KernelRelease(), options.StrictARP) {
		if err := sysctl.Set(value); err != nil && (sysctl == forwarding || sysctl == conntrack) {
			return err
		} else if err != nil {
			log.Warn("Forwarding without one of the settings of IPVS mode", zap.Error(err))
		}
	}
	// The kernel counts whole seconds, and leaves a timeout alone if given zero.
	up := func(d time.Duration) time.Duration { return (d + time.Second - 1).Truncate(time.Second) }
	timeouts := moby.Config{TimeoutTCP: up(options.TCPTimeout), TimeoutTCPFin: up(options.TCPFinTimeout), TimeoutUDP: up(options.UDPTimeout)}
	if err := k.table.handle.SetConfig(&timeouts); err != nil {
		return fmt.Errorf("setting the IPVS timeouts to %s (TCP), %s (TCP after FIN) and %s (UDP): %w",
			timeouts.TimeoutTCP, timeouts.TimeoutTCPFin, timeouts.TimeoutUDP, err)
	}
	return nil
}

// Without these two settings, Services do not work at all.
const (
	forwarding host.Sysctl = "net/ipv4/ip_forward"
	conntrack  host.Sysctl = "net/ipv4/vs/conntrack"
)

// sysctls returns the settings for a kernel release. They govern IPv6 servers too.
func sysctls(release string, strictARP bool) map[host.Sysctl]int {
	values := map[host.Sysctl]int{
		forwarding:                              1,
		conntrack:                               1, // SNAT needs conntrack entries
		"net/ipv4/vs/expire_nodest_conn":        1, // a flow ends with its destination
		"net/ipv4/vs/expire_quiescent_template": 1, // affinity to a draining destination lapses
	}
	// From 4.1 until 5.9, rescheduling a reused source port drops its first
	// packet, which costs the connection a second.
	var major, minor int
	_, _ = fmt.Sscanf(release, "%d.%d", &major, &minor)
	if version := []int{major, minor}; slices.Compare(version, []int{4, 1}) >= 0 && slices.Compare(version, []int{5, 9}) < 0 {
		values["net/ipv4/vs/conn_reuse_mode"] = 0
	}
	if strictARP {
		values["net/ipv4/conf/all/arp_ignore"] = 1
		values["net/ipv4/conf/all/arp_announce"] = 2
	}
	return values
}

func covers(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}
