package host

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"

	"k8s.io/utils/cpuset"
)

// TCPBeLiberal makes conntrack accept packets outside the TCP window.
const TCPBeLiberal Sysctl = "net/netfilter/nf_conntrack_tcp_be_liberal"

const (
	conntrackMax     = Sysctl("net/netfilter/nf_conntrack_max")
	conntrackBuckets = Sysctl("net/netfilter/nf_conntrack_buckets")
	entriesPerBucket = 4
	// maxScaledEntries caps what the number of cores can ask for.
	maxScaledEntries = 1 << 20
)

// Conntrack has kube-proxy's settings for connection tracking. A zero leaves
// the kernel's setting alone.
type Conntrack struct {
	// The table holds MaxPerCore entries for each core, and at least Min.
	MaxPerCore, Min int

	TCPEstablishedTimeout, TCPCloseWaitTimeout time.Duration
	UDPTimeout, UDPStreamTimeout               time.Duration
	// TCPBeLiberal accepts packets outside the TCP window.
	TCPBeLiberal bool
}

// Apply makes all the settings that it can. It never shrinks the table.
func (c Conntrack) Apply() error {
	errs := []error{c.growTable()}
	for name, timeout := range map[Sysctl]time.Duration{
		"tcp_timeout_established": c.TCPEstablishedTimeout, "tcp_timeout_close_wait": c.TCPCloseWaitTimeout,
		"udp_timeout": c.UDPTimeout, "udp_timeout_stream": c.UDPStreamTimeout,
	} {
		if timeout > 0 {
			errs = append(errs, ("net/netfilter/nf_conntrack_" + name).Set(int(timeout/time.Second)))
		}
	}
	if c.TCPBeLiberal {
		errs = append(errs, TCPBeLiberal.Set(1))
	}
	return errors.Join(errs...)
}

func (c Conntrack) growTable() error {
	if c.MaxPerCore <= 0 {
		return nil
	}
	// The cores that a cpuset keeps from this process count too, since they carry traffic.
	online, _ := cpuset.NumCPU() // 0 without /sys
	entries := max(min(c.MaxPerCore*max(online, runtime.NumCPU()), maxScaledEntries), c.Min)
	// All network namespaces share the table. Some kernels let any of them set its
	// maximum, but only in the machine's own is the number of buckets writable.
	buckets, err := os.Stat(conntrackBuckets.path())
	if err != nil {
		return fmt.Errorf("sizing the conntrack table: %w", err)
	}
	if buckets.Mode()&0o200 != 0 {
		return errors.Join(conntrackMax.raise(entries), conntrackBuckets.raise(entries/entriesPerBucket))
	}
	current, err := conntrackMax.Get()
	if err == nil && current < entries {
		err = fmt.Errorf("cannot raise %s from %d to %d outside the machine's own network namespace: "+
			"raise it on the machine, or set --conntrack-max-per-core=0", conntrackMax, current, entries)
	}
	return err
}
