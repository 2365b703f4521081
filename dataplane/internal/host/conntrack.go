package host

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"
)

// TCPBeLiberal makes conntrack accept packets outside the TCP window.
const TCPBeLiberal Sysctl = "net/netfilter/nf_conntrack_tcp_be_liberal"

const (
	conntrackMax      = Sysctl("net/netfilter/nf_conntrack_max")
	conntrackHashSize = "/sys/module/nf_conntrack/parameters/hashsize"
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
	entries := max(min(c.MaxPerCore*runtime.NumCPU(), maxScaledEntries), c.Min)
	if current, err := conntrackMax.Get(); err != nil || current >= entries {
		return err
	}
	// Only the machine's own network namespace may set this, which also keeps an
	// agent in any other from resizing the hash table that all of them share.
	if err := conntrackMax.Set(entries); err != nil {
		return err
	}
	text, err := os.ReadFile(conntrackHashSize)
	if buckets, _ := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && buckets < entries/4 {
		err = os.WriteFile(conntrackHashSize, []byte(strconv.Itoa(entries/4)), 0)
	}
	if err != nil {
		return fmt.Errorf("enlarging the conntrack hash table: %w", err)
	}
	return nil
}
