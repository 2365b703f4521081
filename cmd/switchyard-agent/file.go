package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
	strictjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"github.com/switchyard-proxy/switchyard/dataplane"
	"github.com/switchyard-proxy/switchyard/internal/documents"
)

var fileType = metav1.TypeMeta{APIVersion: kubeproxy.SchemeGroupVersion.String(), Kind: "KubeProxyConfiguration"}

// setDefaults fills in what a file leaves empty, as kubeadm's leaves nearly everything.
func setDefaults(c *kubeproxy.KubeProxyConfiguration) {
	d := dataplane.DefaultConfig()
	c.TypeMeta = fileType
	c.Mode = cmp.Or(c.Mode, kubeproxy.ProxyMode(d.Mode))
	c.DetectLocalMode = cmp.Or(c.DetectLocalMode, kubeproxy.LocalMode(d.DetectLocal))
	c.BindAddress = cmp.Or(c.BindAddress, "0.0.0.0")
	if addr, _ := netip.ParseAddr(c.BindAddress); addr.Is6() {
		d.HealthzAddress, d.MetricsAddress = "[::]:10256", "[::1]:10249"
	}
	c.HealthzBindAddress, c.MetricsBindAddress = cmp.Or(c.HealthzBindAddress, d.HealthzAddress), cmp.Or(c.MetricsBindAddress, d.MetricsAddress)
	c.OOMScoreAdj = cmp.Or(c.OOMScoreAdj, new(int32(-999)))
	c.Logging.Format = cmp.Or(c.Logging.Format, "text")

	c.IPTables.MasqueradeBit = cmp.Or(c.IPTables.MasqueradeBit, new(int32(d.MasqueradeBit)))
	c.NFTables.MasqueradeBit = cmp.Or(c.NFTables.MasqueradeBit, new(int32(d.MasqueradeBit)))
	c.IPTables.LocalhostNodePorts = cmp.Or(c.IPTables.LocalhostNodePorts, &d.IPTables.LocalhostNodePorts)
	for _, period := range []*metav1.Duration{&c.IPTables.SyncPeriod, &c.IPVS.SyncPeriod, &c.NFTables.SyncPeriod} {
		period.Duration = cmp.Or(period.Duration, d.SyncPeriod)
	}
	c.Conntrack.MaxPerCore = cmp.Or(c.Conntrack.MaxPerCore, new(int32(d.Conntrack.MaxPerCore)))
	c.Conntrack.Min = cmp.Or(c.Conntrack.Min, new(int32(d.Conntrack.Min)))
	c.Conntrack.TCPEstablishedTimeout = cmp.Or(c.Conntrack.TCPEstablishedTimeout, &metav1.Duration{Duration: d.Conntrack.TCPEstablishedTimeout})
	c.Conntrack.TCPCloseWaitTimeout = cmp.Or(c.Conntrack.TCPCloseWaitTimeout, &metav1.Duration{Duration: d.Conntrack.TCPCloseWaitTimeout})
}

// decodeFile reads a KubeProxyConfiguration. Like kube-proxy, it only warns of
// fields that are unknown or repeated.
func decodeFile(content []byte) (_ *kubeproxy.KubeProxyConfiguration, warnings []string, _ error) {
	var found []*kubeproxy.KubeProxyConfiguration
	// A kubeadm file has other kinds in it as well.
	for document, err := range documents.Read(content) {
		if repeated, ok := errors.AsType[documents.RepeatedKeyError](err); ok {
			warnings = append(warnings, "--config: "+repeated.Error())
		} else if err != nil {
			return nil, nil, err
		}
		var kind metav1.TypeMeta
		if err := strictjson.UnmarshalCaseSensitivePreserveInts(document, &kind); err != nil || kind != fileType {
			continue
		}
		c := &kubeproxy.KubeProxyConfiguration{}
		tolerated, err := strictjson.UnmarshalStrict(document, c)
		if err != nil {
			return nil, nil, cmp.Or(locateError(nil, document), err)
		}
		for _, field := range tolerated {
			warnings = append(warnings, "--config: "+field.Error())
		}
		found = append(found, c)
	}
	if len(found) != 1 {
		return nil, nil, fmt.Errorf("it must hold one %s of apiVersion %s, and holds %d", fileType.Kind, fileType.APIVersion, len(found))
	}
	setDefaults(found[0])
	return found[0], warnings, nil
}

// locateError returns the error of decoding a value at a path in the file, if there is
// one, with the innermost field at fault. Errors of durations do not name theirs.
func locateError(path []string, value json.RawMessage) error {
	alone := value
	for _, key := range slices.Backward(path) {
		alone, _ = json.Marshal(map[string]json.RawMessage{key: alone})
	}
	err := strictjson.UnmarshalCaseSensitivePreserveInts(alone, &kubeproxy.KubeProxyConfiguration{})
	if err == nil {
		return nil
	}
	// No field lies deeper than this, and each level copies all those below it.
	const maxPath = 4
	var fields map[string]json.RawMessage
	if len(path) < maxPath {
		_ = json.Unmarshal(value, &fields) // any other value has none
	}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		if inner := locateError(append(path, key), fields[key]); inner != nil {
			return inner
		}
	}
	return fmt.Errorf("%s: %w", strings.Join(path, "."), err)
}

func writeFile(path string, c *kubeproxy.KubeProxyConfiguration) error {
	content, err := yaml.Marshal(c)
	if err == nil {
		err = os.WriteFile(path, content, 0o644)
	}
	if err != nil {
		return fmt.Errorf("--write-config-to: %w", err)
	}
	return nil
}
