//go:build integration

package nftables

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// counted is a Backend that has committed its Services, with its metrics.
type counted struct {
	*Backend
	node     backend.Node
	registry *prometheus.Registry
}

func startCounted(t *testing.T, family state.Family, services ...*state.Service) counted {
	c, settings := counted{node: backendtest.Node(family), registry: prometheus.NewRegistry()}, backendtest.Settings(family)
	settings.Metrics = c.registry
	var err error
	c.Backend, err = New(settings)
	must(t, err)
	t.Cleanup(func() { c.Close() })
	c.Stage(c.node, backendtest.Created(services...))
	must(t, c.Commit(t.Context()))
	return c
}

// failures takes "sync" or "cleanup".
func (c counted) failures(t *testing.T, kind string) float64 {
	families, err := c.registry.Gather()
	must(t, err)
	for _, f := range families {
		if f.GetName() == "kubeproxy_sync_proxy_rules_nftables_"+kind+"_failures_total" {
			return f.GetMetric()[0].GetCounter().GetValue()
		}
	}
	t.Fatalf("no metric counts %s failures", kind)
	return 0
}

func TestOnlyTheServiceThatTheKernelRejectsIsRefused(t *testing.T) {
	inEachFamily(t, func(t *testing.T, family state.Family) {
		c, services := startCounted(t, family), backendtest.Uniform(family, 500, 10)
		good := services[250]
		bad := backendtest.WithEndpoints(good, backendtest.SpareEndpoint(1-family, 0))
		services[250] = bad
		c.Stage(c.node, backendtest.Created(services...))
		refusal, _ := errors.AsType[backend.Refusal](c.Commit(t.Context()))
		if len(refusal) != 1 || !errors.Is(refusal[bad.Name], unix.EINVAL) {
			t.Fatalf("want only %s refused, got %#v", bad.Name, refusal)
		}
		if c.failures(t, "sync") == 0 {
			t.Error("the failure was not counted")
		}
		c.Stage(c.node, []backend.Change{{Old: bad, New: good}})
		must(t, c.Commit(t.Context()))
		backendtest.ExpectInSync(t, c, "without the bad Service")
	})
}

func TestCommitRepairsWhatMadeItFail(t *testing.T) {
	inEachFamily(t, func(t *testing.T, family state.Family) {
		victim := backendtest.Victim(family)
		c := startCounted(t, family, victim)
		nft(t, family, "flush map $table endpoints-1")
		c.Stage(c.node, []backend.Change{{Old: victim, New: withSpares(victim, 0, 2)}})
		must(t, c.Commit(t.Context()))
		backendtest.ExpectInSync(t, c, "after the commit")
		if got := c.failures(t, "sync"); got != 1 {
			t.Errorf("%v failures were counted, want 1", got)
		}
	})
}

// cancelledAfter is a context that ends once it has been consulted a number of times.
type cancelledAfter struct {
	context.Context
	calls int
}

func (c *cancelledAfter) Err() error {
	if c.calls--; c.calls < 0 {
		return context.Canceled
	}
	return nil
}

func TestAnInterruptedCommitIsFinishedByTheNext(t *testing.T) {
	inEachFamily(t, func(t *testing.T, family state.Family) {
		c, services := startCounted(t, family), backendtest.Uniform(family, 1000, 10)
		c.Stage(c.node, backendtest.Created(services...))
		if err := c.Commit(&cancelledAfter{t.Context(), 1}); !errors.Is(err, context.Canceled) {
			t.Fatalf("Commit = %v, want it cancelled", err)
		}
		// These were written in part, and must not be left behind.
		var gone []backend.Change
		for _, service := range services[:500] {
			gone = append(gone, backend.Change{Old: service})
		}
		c.Stage(c.node, gone)
		must(t, c.Commit(t.Context()))
		backendtest.ExpectInSync(t, c, "after the second commit")
	})
}

func TestAChainThatCannotBeDeletedFailsNoService(t *testing.T) {
	inEachFamily(t, func(t *testing.T, family state.Family) {
		plain, pinned := backendtest.Victim(family), backendtest.Victim(family)
		pinned.Affinity = time.Hour
		c := startCounted(t, family, pinned)
		nft(t, family, "add chain $table meddler; add rule $table meddler jump remember-3600s")
		c.Stage(c.node, []backend.Change{{Old: pinned, New: plain}})
		must(t, c.Commit(t.Context()))
		if sync, cleanup := c.failures(t, "sync"), c.failures(t, "cleanup"); sync != 0 || cleanup != 1 {
			t.Errorf("%v sync and %v cleanup failures were counted, want 0 and 1", sync, cleanup)
		}
		_, err := c.ReadBack(t.Context(), backend.Repair)
		must(t, err)
		must(t, c.Commit(t.Context()))
		backendtest.ExpectInSync(t, c, "after repairing")
	})
}

func TestDriftInTheObjectsOfAnyKindOfServiceIsFoundAndRepaired(t *testing.T) {
	inEachFamily(t, func(t *testing.T, family state.Family) {
		service := withRanges(withSpares(backendtest.Victim(family), 0, 300), 2)
		service.Affinity = time.Hour
		c, lock := startCounted(t, family, service, fixture(family, 1)), backend.NewLock()
		fill := strings.NewReplacer("$frontend", fmt.Sprint(service.ClusterIP, " . tcp . 80"), "$spare", service.ClusterIP.String())
		for _, script := range []string{
			"delete element $table endpoints-upto-4096 { $frontend . 299 }",
			"add element $table endpoints-upto-4096 { $frontend . 300 : $spare . 1 }",
			"flush map $table endpoints-upto-4096",
			"delete element $table more-than { $frontend . 256 }",
			"delete element $table affinity-slots { $frontend . 7 }",
			"flush map $table affinity-kinds",
			"flush map $table affinity-chains",
			"flush map $table affinity-endpoints",
			"flush chain $table remember-3600s",
			"flush chain $table pick-affinity-512",
			"flush set $table admitted",
			"flush set $table restricted",
			"flush chain $table filter-output",
		} {
			nft(t, family, fill.Replace(script))
			inspected, inspectErr := c.Inspect(t.Context(), lock, service)
			if err := c.Audit(t.Context(), lock); !errors.Is(err, backend.ErrDrift) {
				t.Errorf("after %q, Audit = %v", script, err)
			}
			audited, readErr := c.ReadBack(t.Context(), backend.Repair)
			must(t, errors.Join(inspectErr, readErr))
			if len(audited) == 0 || !slices.Equal(inspected, audited) || audited[0].Service != service.Name || audited[len(audited)-1].Service != service.Name {
				t.Errorf("after %q, Inspect found %v and ReadBack %v", script, inspected, audited)
			}
			must(t, c.Commit(t.Context()))
			backendtest.ExpectInSync(t, c, "after repairing "+script)
		}
	})
}

func TestARestartRemovesAllOfALargeServiceThatHasGone(t *testing.T) {
	inEachFamily(t, func(t *testing.T, family state.Family) {
		startCounted(t, family, withSpares(backendtest.Victim(family), 0, 300))
		startCounted(t, family)
		if listing := nft(t, family, "list ruleset"); strings.Contains(listing, "8080") {
			t.Errorf("endpoints are left:\n%s", listing)
		}
	})
}

func TestIntactNoticesATableThatNoLongerWorks(t *testing.T) {
	for _, script := range []string{"flush table $table", "delete table $table", "add table $table { flags dormant; }"} {
		inEachFamily(t, func(t *testing.T, family state.Family) {
			c := startCounted(t, family)
			nft(t, family, script)
			if intact, err := c.Intact(t.Context()); intact || err != nil {
				t.Errorf("after %q, Intact = %v, %v", script, intact, err)
			}
		})
	}
}

func TestAMissingFeatureIsNamedAndNothingIsTouched(t *testing.T) {
	inEachFamily(t, func(t *testing.T, family state.Family) {
		conn, err := openReader(family)
		must(t, err)
		defer conn.Close()
		unknown := feature{"time travel", func(r *rules) { r.rule().expression("time-travel").end() }}
		got := writesDuring(t, func() {
			must(t, probe(conn, features))
			err = probe(conn, []feature{features[0], unknown, features[1]})
		})
		if err == nil || !strings.Contains(err.Error(), "this kernel lacks time travel") {
			t.Errorf("probe = %v", err)
		}
		if got != (writes{}) {
			t.Errorf("probing wrote %+v", got)
		}
	})
}
