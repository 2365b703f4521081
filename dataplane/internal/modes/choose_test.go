//go:build integration

package modes

import (
	"errors"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

func TestMain(m *testing.M) { netns.Main(m) }

func TestNFTablesIsChosenUnlessTheKernelRefusesIt(t *testing.T) {
	backendtest.Inside(t, func() {
		core, logs := observer.New(zap.InfoLevel)
		if got := Choose(state.IPv4, zap.New(core)).Name; got != "nftables" || logs.Len() > 0 {
			t.Errorf("chose %s, and logged %v", got, logs.All())
		}
		// Capabilities are a thread's own, and this one gets them back.
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		var all [2]unix.CapUserData
		err := unix.Capget(&header, &all[0])
		fewer := all
		fewer[0].Effective &^= 1 << unix.CAP_NET_ADMIN
		err = errors.Join(err, unix.Capset(&header, &fewer[0]))
		got := Choose(state.IPv4, zap.New(core)).Name
		if err = errors.Join(err, unix.Capset(&header, &all[0])); err != nil {
			t.Fatal(err)
		}
		if got != "iptables" || logs.FilterFieldKey("error").Len() != 1 {
			t.Errorf("where the kernel refuses nftables, chose %s, and logged %v", got, logs.All())
		}
	})
}
