//go:build integration

package deploy

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

// The table's size belongs to the whole machine. So the agent gets a mount namespace
// in which plain files cover the kernel's, and which tells it of 16,384 cores.
func TestInitOnlySizesTheConntrackTable(t *testing.T) {
	const script = `
		mount --bind "$1/online" /sys/devices/system/cpu/online
		mount --bind "$1/max" /proc/sys/net/netfilter/nf_conntrack_max
		mount --bind "$1/buckets" /proc/sys/net/netfilter/nf_conntrack_buckets
		exec "$2" --init-only --proxy-mode=nftables --conntrack-max-per-core=8 --conntrack-min=1024`
	// The kernel makes the number of buckets read-only in all namespaces but the machine's own.
	const machine, other = 0o644, 0o444
	_, agent := programs(t)
	for name, c := range map[string]struct {
		namespace     os.FileMode
		before, after [2]string // the maximum and the buckets
		failure       string
	}{
		"both are small":                      {machine, [2]string{"4096", "1024"}, [2]string{"131072", "32768"}, ""},
		"only the hash table is small":        {machine, [2]string{"999999", "1024"}, [2]string{"999999", "32768"}, ""},
		"only the maximum is small":           {machine, [2]string{"4096", "65536"}, [2]string{"131072", "65536"}, ""},
		"another namespace, small hash table": {other, [2]string{"999999", "1024"}, [2]string{"999999", "1024"}, ""},
		"another namespace, both small":       {other, [2]string{"4096", "1024"}, [2]string{"4096", "1024"}, "--conntrack-max-per-core=0"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			harness.Must(t, os.WriteFile(filepath.Join(dir, "online"), []byte("0-16383\n"), 0o644))
			harness.Must(t, os.WriteFile(filepath.Join(dir, "max"), []byte(c.before[0]), 0o644))
			harness.Must(t, os.WriteFile(filepath.Join(dir, "buckets"), []byte(c.before[1]), c.namespace))
			host, err := netns.New()
			harness.Must(t, err)
			defer host.Close()
			_, err = host.Run("unshare", "--mount", "sh", "-ec", script, "sh", dir, agent)
			if (err != nil) != (c.failure != "") || (err != nil && !strings.Contains(err.Error(), c.failure)) {
				t.Errorf("got the error %v, want %q", err, c.failure)
			}
			for i, file := range []string{"max", "buckets"} {
				if got, err := os.ReadFile(filepath.Join(dir, file)); string(got) != c.after[i] {
					t.Errorf("%s is %s, %v, want %s", file, got, err, c.after[i])
				}
			}
		})
	}
}
