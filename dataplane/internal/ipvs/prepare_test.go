package ipvs

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// hideIPVS makes the host seem to have neither IPVS nor any program.
func hideIPVS(t *testing.T) {
	original := procFile
	procFile = filepath.Join(t.TempDir(), "ip_vs")
	t.Cleanup(func() { procFile = original })
	t.Setenv("PATH", t.TempDir())
}

func expectError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one with %q", err, text)
	}
}

func openAndClose(t *testing.T, options Options) error {
	b, err := New(t.Context(), backendtest.Settings(state.IPv4), options)
	if err != nil {
		return err
	}
	return b.Close()
}

func TestRemovalSucceedsWithoutIPVSOrIPTables(t *testing.T) {
	hideIPVS(t)
	for _, family := range state.Families {
		must(t, Remove(t.Context(), family))
		must(t, RemoveKubeProxy(t.Context(), family, nil))
	}
}

func TestMalformedSchedulerNamesAreRejected(t *testing.T) {
	for _, name := range []string{"none", "RR", "../rr", "r r", strings.Repeat("r", 16)} {
		expectError(t, openAndClose(t, Options{Scheduler: name}), "is not the name of an IPVS scheduler")
	}
}

func TestPortReuseIsChangedOnlyOnKernelsThatStall(t *testing.T) {
	for release, want := range map[string]bool{
		"3.10.0-1160.el7.x86_64": false, "4.0.9": false, "4.1.0": true, "4.18.0-553.el8_10": true,
		"5.8.18": true, "5.9": false, "5.10.0-28-amd64": false, "6.1.0": false, "unknown": false,
	} {
		if value, got := sysctls(release, false)["net/ipv4/vs/conn_reuse_mode"]; got != want || value != 0 {
			t.Errorf("%s: conn_reuse_mode is set: %v, to %d", release, got, value)
		}
	}
}
