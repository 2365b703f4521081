//go:build integration

package ipvs

import (
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

func TestMain(m *testing.M) { netns.Main(m) }

func TestAKernelWithoutIPVSIsNamedAndLeftAlone(t *testing.T) {
	hideIPVS(t)
	backendtest.Inside(t, func() {
		const forwarding = host.Sysctl("net/ipv4/ip_forward")
		must(t, forwarding.Set(0))
		_, err := New(t.Context(), backendtest.Settings(state.IPv4), Options{})
		expectError(t, err, "this kernel has no IPVS")
		if value, err := forwarding.Get(); value != 0 || err != nil {
			t.Errorf("%s is %d, %v", forwarding, value, err)
		}
	})
}
