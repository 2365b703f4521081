//go:build integration

package faults

import (
	"flag"
	"runtime"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

var options = harness.Flags()

func TestMain(m *testing.M) {
	options.Source = harness.Manifests
	// Tests mostly wait, so more can run at once than there are processors.
	if runtime.NumCPU() > 1 {
		_ = flag.Set("test.parallel", "6")
	}
	netns.Main(m)
}
