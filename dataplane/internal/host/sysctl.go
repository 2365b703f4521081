// Package host reads and sets what belongs to the machine rather than to a
// Service: sysctls and addresses. It writes no packet rules.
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

// Sysctl is a numeric kernel setting, named by its path under /proc/sys.
type Sysctl string

func (s Sysctl) path() string { return "/proc/sys/" + string(s) }

func (s Sysctl) String() string { return strings.ReplaceAll(string(s), "/", ".") }

func (s Sysctl) Get() (int, error) {
	text, err := os.ReadFile(s.path())
	if err != nil {
		return 0, fmt.Errorf("reading sysctl %s: %w", s, err)
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

// Set writes the value only if it differs, so that an agent without the right
// to write can follow one that ran with --init-only.
func (s Sysctl) Set(value int) error {
	if current, err := s.Get(); err == nil && current == value {
		return nil
	}
	if err := os.WriteFile(s.path(), []byte(strconv.Itoa(value)), 0); err != nil {
		return fmt.Errorf("setting sysctl %s to %d (run the agent once with --init-only and full privileges): %w", s, value, err)
	}
	return nil
}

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
