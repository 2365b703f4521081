// Package health answers the kubelet's and load balancers' probes, in
// kube-proxy's formats. It is told what is in the kernel, and never looks itself.
package health

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/internal/metric"
)

// Checker judges the node by what it has received. With nothing pending the node
// is healthy, so the loss of the control plane cannot fail it.
type Checker struct {
	Desired *desired.State
	// Timeout is how long a change may be pending.
	Timeout time.Duration
}

// Healthy reports whether no family has kept a change pending for too long.
func (c Checker) Healthy() bool { return !slices.ContainsFunc(c.Desired.Status().Families, c.overdue) }

// overdue is false while the agent stands by, because kube-proxy then forwards in its place.
func (c Checker) overdue(p desired.Progress) bool {
	return !p.PendingSince.IsZero() && time.Since(p.PendingSince) >= c.Timeout && !p.StandingBy
}

// Probes returns the handler of /healthz and /livez.
func (c Checker) Probes(metrics prometheus.Registerer) http.Handler {
	mux := http.NewServeMux()
	for path, withEligibility := range map[string]bool{"healthz": true, "livez": false} {
		responses := metric.With(metrics).Counters("kubeproxy_proxy_"+path+"_total", "Responses to /"+path+".", "code")
		responses.WithLabelValues("200")
		responses.WithLabelValues("503")
		mux.HandleFunc("/"+path, func(w http.ResponseWriter, _ *http.Request) {
			responses.WithLabelValues(strconv.Itoa(c.answer(w, withEligibility))).Inc()
		})
	}
	return mux
}

func (c Checker) answer(w http.ResponseWriter, withEligibility bool) (code int) {
	type family struct {
		LastUpdated time.Time `json:"lastUpdated"`
		Healthy     bool      `json:"healthy"`
	}
	body := struct {
		LastUpdated  time.Time         `json:"lastUpdated"`
		CurrentTime  time.Time         `json:"currentTime"`
		NodeEligible *bool             `json:"nodeEligible,omitempty"`
		Healthy      bool              `json:"healthy"`
		Status       map[string]family `json:"status,omitempty"`
	}{Healthy: true, Status: map[string]family{}}
	status := c.Desired.Status()
	node, _ := status.NodeRecords.Node()
	for _, p := range status.Families {
		f := family{cmp.Or(p.LastSync, status.Started), !c.overdue(p)}
		body.Status[p.Family.String()], body.Healthy = f, body.Healthy && f.Healthy
		if f.LastUpdated.After(body.LastUpdated) {
			body.LastUpdated = f.LastUpdated
		}
		// With no view there is no Node to go by, but an earlier run's rules still forward.
		node.Eligible = node.Eligible || (status.Origin == desired.NoView && p.Serving)
	}
	ok := body.Healthy
	if withEligibility {
		body.NodeEligible, ok = &node.Eligible, ok && node.Eligible
	}
	body.CurrentTime = time.Now()
	if ok {
		body.LastUpdated = body.CurrentTime
	}
	code = writeHeader(w, ok)
	_ = json.NewEncoder(w).Encode(body)
	return code
}

func writeHeader(w http.ResponseWriter, ok bool) (code int) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	code = http.StatusOK
	if !ok {
		code = http.StatusServiceUnavailable
	}
	w.WriteHeader(code)
	return code
}
