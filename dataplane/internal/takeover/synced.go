package takeover

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/kubeproxy"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// kube-proxy sets the first of these for each family when it starts, and the second after each sync that works.
const (
	queuedMetric = "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds"
	syncedMetric = "kubeproxy_sync_proxy_rules_last_timestamp_seconds"
)

// syncCheck finds out whether kube-proxy forwards this node's Services. Its rules
// alone may be a dead one's, and its word alone does not show that they are still
// there, so it takes both.
type syncCheck struct {
	addresses Addresses
	// firstUpdate is the first lastUpdated on the health page of this run of kube-proxy.
	firstUpdate string
}

// AwaitSynced returns nil once kube-proxy can forward in the agent's place. It is
// for use without Run, when no agent holds kube-proxy's ports.
func (m *Monitor) AwaitSynced(ctx context.Context) error {
	const reminderPeriod = time.Minute
	check := syncCheck{addresses: m.Addresses}
	for reason, logged := "", (time.Time{}); ; pause.For(ctx, time.Second) {
		err := check.synced(ctx)
		switch {
		case ctx.Err() != nil:
			return errors.New("stopped while waiting for kube-proxy; nothing was removed")
		case err == nil:
			m.Log.Info("kube-proxy has written its rules")
			return nil
		case err.Error() != reason || time.Since(logged) > reminderPeriod:
			reason, logged = err.Error(), time.Now()
			m.Log.Info("Waiting for kube-proxy to write its rules before removing ours. If the node is to have no kube-proxy, "+
				"pass --await-kube-proxy=false or set SWITCHYARD_AWAIT_KUBE_PROXY=false", zap.String("reason", reason))
		}
	}
}

// synced returns nil if a running kube-proxy has finished a sync and its rules
// are in the kernel. Otherwise it says what is missing.
func (c *syncCheck) synced(ctx context.Context) (err error) {
	var families []state.Family
	hostIPs, _ := host.Addresses() // without them, the other addresses are still tried
	metrics := metricsServer.probe(ctx, c.addresses.Metrics, hostIPs...)
	if metrics.found(kubeProxy) {
		families, err = syncedFamilies(ctx, metrics.url)
	} else {
		err = c.healthUpdated(ctx)
	}
	if err != nil {
		return err
	}
	if len(families) == 0 {
		// kube-proxy has not named its families, so its rules must.
		families = inUse(slices.DeleteFunc(slices.Clone(state.Families[:]), func(family state.Family) bool {
			found, _ := hasRules(family, true)
			return !found
		}))
	}
	if len(families) == 0 {
		return errors.New("kube-proxy runs, but has no rules; if they were deleted, restart it")
	}
	for _, family := range families {
		if complete, err := rulesComplete(ctx, family, string(metrics.body)); err != nil {
			return fmt.Errorf("reading kube-proxy's %s rules: %w", family, err)
		} else if !complete {
			return fmt.Errorf("kube-proxy runs, but its %s rules are missing; if they were deleted, restart it", family)
		}
	}
	return nil
}

// syncedFamilies fails unless kube-proxy has synced each of its families that
// the node uses. An older kube-proxy does not label its metrics, and gives none.
func syncedFamilies(ctx context.Context, url string) ([]state.Family, error) {
	_, page := get(ctx, url+"/metrics")
	parser := expfmt.NewTextParser(model.UTF8Validation)
	metrics, err := parser.TextToMetricFamilies(bytes.NewReader(page))
	if err != nil {
		return nil, fmt.Errorf("reading kube-proxy's metrics: %w", err)
	}
	synced := slices.DeleteFunc(metrics[syncedMetric].GetMetric(), func(m *dto.Metric) bool { return m.GetGauge().GetValue() == 0 })
	families := inUse(familiesOf(metrics[queuedMetric].GetMetric()))
	if len(synced) == 0 || slices.ContainsFunc(families, func(f state.Family) bool { return !slices.Contains(familiesOf(synced), f) }) {
		return nil, errors.New("kube-proxy runs, but has not finished a sync")
	}
	return families, nil
}

func familiesOf(series []*dto.Metric) (families []state.Family) {
	for _, metric := range series {
		for _, label := range metric.GetLabel() {
			for _, family := range state.Families {
				if label.GetName() == "ip_family" && label.GetValue() == family.String() {
					families = append(families, family)
				}
			}
		}
	}
	return families
}

// inUse leaves out a family in which the host has no address, unless that would
// leave none. kube-proxy tries both, and one that is unused may never work.
func inUse(families []state.Family) []state.Family {
	addrs, _ := host.Addresses()
	used := slices.DeleteFunc(slices.Clone(families), func(family state.Family) bool {
		return !slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return addr.IsGlobalUnicast() && state.FamilyOf(addr) == family })
	})
	if len(used) == 0 {
		return families
	}
	return used
}

// healthUpdated stands in for the metrics. kube-proxy also sets lastUpdated when
// it starts, so only a change shows a sync.
func (c *syncCheck) healthUpdated(ctx context.Context) error {
	var page struct{ LastUpdated string }
	if json.Unmarshal(healthServer.probe(ctx, c.addresses.Health).body, &page) != nil {
		c.firstUpdate = ""
		return errors.New("no kube-proxy answers on its metrics port or its health port")
	}
	if c.firstUpdate == "" || strings.HasPrefix(c.firstUpdate, "0001-") {
		c.firstUpdate = page.LastUpdated
	}
	if page.LastUpdated == c.firstUpdate {
		return errors.New("kube-proxy runs, but does not answer on its metrics port; its next sync will do, which any change to a Service causes")
	}
	return nil
}

// rulesComplete reports whether the kernel has the result of a whole sync in
// kube-proxy's mode, or in any if that is "". nftables mode writes its table in
// one transaction. The others link an empty KUBE-SERVICES first, and fill it last.
func rulesComplete(ctx context.Context, family state.Family, mode string) (bool, error) {
	if found, err := xtables.HasChain(family, xtables.NFT, kubeproxy.NFTablesServices); mode == "nftables" || (mode == "" && found) {
		return found, err
	}
	var errs []error
	for _, variant := range variants {
		complete, err := servicesLinkedAndFilled(ctx, family, variant)
		if complete {
			return true, nil
		}
		errs = append(errs, err)
	}
	return false, errors.Join(errs...)
}

func servicesLinkedAndFilled(ctx context.Context, family state.Family, variant xtables.Variant) (bool, error) {
	if found, err := xtables.HasChain(family, variant, kubeproxy.NATServices); !found {
		return false, err
	}
	program, err := xtables.Open(ctx, family, variant)
	if err != nil {
		return false, err
	}
	for _, hook := range []string{"PREROUTING", "OUTPUT"} {
		targets, err := program.Targets(ctx, xtables.Chain{Table: xtables.NAT, Name: hook})
		if !slices.Contains(targets, kubeproxy.NATServices.Name) {
			return false, err
		}
	}
	rules, err := program.Targets(ctx, kubeproxy.NATServices)
	return len(rules) > 0, err
}
