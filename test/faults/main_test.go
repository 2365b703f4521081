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
	// Some faults take a quarter of a minute just to be noticed.
	_ = flag.Set("patience", "1m")
	// Tests mostly wait, so more can run at once than there are processors.
	if runtime.NumCPU() > 1 {
		_ = flag.Set("test.parallel", "6")
	}
	netns.Main(m)
}
