//go:build integration

package deploy

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

const (
	alertsFile     = chart + "/monitoring/alerts.yaml"
	alertTestsFile = chart + "/monitoring/alerts_test.yaml"
)

var (
	loopback = netip.MustParseAddr("127.0.0.1")
	// selector is a metric's name with any matchers.
	selector = regexp.MustCompile(`\b(switchyard|kubeproxy|process|go)_\w+(\{[^}]*\})?`)
)

type rule struct{ Alert, Expr string }

func alerts(t *testing.T) []rule {
	var file struct{ Groups []struct{ Rules []rule } }
	harness.Must(t, yaml.Unmarshal([]byte(read(t, alertsFile)), &file))
	return file.Groups[0].Rules
}

func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	harness.Must(t, json.Unmarshal([]byte(read(t, chart+"/monitoring/dashboard.json")), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.ReplaceAll(target.Expr, "$__rate_interval", "1m"))
		}
	}
	return queries
}

func TestAlertsFireWhenTheyShould(t *testing.T) {
	mustRun(t, "promtool", "test", "rules", alertTestsFile)
	for _, rule := range alerts(t) {
		if !strings.Contains(read(t, alertTestsFile), "alertname: "+rule.Alert+"\n") {
			t.Errorf("%s has no test", rule.Alert)
		}
		if !strings.Contains(read(t, "../../docs/runbook.md"), "## "+rule.Alert+"\n") {
			t.Errorf("%s is not in the runbook", rule.Alert)
		}
	}
}

// prometheus is a real one, which scrapes every second.
type prometheus struct {
	t    *testing.T
	host *lab.Host
}

func (in *installation) startPrometheus() prometheus {
	host := in.AddHost("prometheus")
	config := filepath.Join(host.Dir, "prometheus.yaml")
	harness.Must(in.t, os.WriteFile(config, fmt.Appendf(nil, `
global: {scrape_interval: 1s}
scrape_configs:
  - {job_name: switchyard-controlplane, static_configs: [{targets: [%q, %q]}]}
  - {job_name: kube-proxy, static_configs: [{targets: [%q, %q]}]}
`, in.replicas[0].port("http"), in.replicas[1].port("http"), in.agents[0].port("status"), in.agents[1].port("status")), 0o644))
	_, err := host.Start(host.Command("prometheus", "--config.file="+config, "--storage.tsdb.path="+filepath.Join(host.Dir, "data")))
	harness.Must(in.t, err)
	return prometheus{in.t, host}
}

// query returns the labels of each series in the answer.
func (p prometheus) query(expression string) (series []map[string]string, _ error) {
	body, err := p.host.GetOK(p.t.Context(), "http://127.0.0.1:9090/api/v1/query?query="+url.QueryEscape(expression))
	if err != nil {
		return nil, err
	}
	var answer struct {
		Data struct {
			Result []struct{ Metric map[string]string }
		}
	}
	err = json.Unmarshal([]byte(body), &answer)
	for _, result := range answer.Data.Result {
		series = append(series, result.Metric)
	}
	return series, err
}

// await waits until an expression gives some series, or until it gives none.
func (p prometheus) await(expression string, some bool) (series []map[string]string) {
	p.t.Helper()
	harness.Eventually(p.t, func() (err error) {
		if series, err = p.query(expression); err == nil && (len(series) > 0) != some {
			err = fmt.Errorf("%s gives %v", expression, series)
		}
		return err
	})
	return series
}

func (in *installation) expectMonitoring() {
	p := in.startPrometheus()
	p.await("sum(up) == 4", true)
	p.await(`count(switchyard_replicas{state="serving"} == 2) == 2`, true)
	p.await("kubeproxy_network_programming_duration_seconds_count > 0", true)
	for _, query := range dashboardQueries(in.t) {
		p.await(query, true)
	}
	conditions := map[string]string{}
	for _, rule := range alerts(in.t) {
		for _, series := range selector.FindAllString(rule.Expr, -1) {
			p.await(series, true)
		}
		conditions[rule.Alert] = rule.Expr
		p.await(rule.Expr, false)
	}

	first, second := objects.NewService("first").External(), objects.NewService("second")
	second.Spec.ExternalIPs = first.Spec.ExternalIPs
	in.Apply(first, second)
	p.await(conditions["SwitchyardServiceRefused"], true)
	in.Delete(first)
	p.await(conditions["SwitchyardServiceRefused"], false)

	reference := read(in.t, "../../docs/metrics.md")
	for _, series := range p.await(`{__name__=~"(switchyard|kubeproxy)_.*", __name__!~".*_(bucket|sum)"}`, true) {
		if name := strings.TrimSuffix(series["__name__"], "_count"); !strings.Contains(reference, "`"+name+"`") {
			in.t.Errorf("docs/metrics.md lacks %s", name)
		}
	}
}
