package main

import (
	"os"
	"testing"

	"sigs.k8s.io/yaml"
)

// FuzzConfigurationFile checks that no file causes a panic, and that a valid one
// can be read again after --write-config-to has written it.
func FuzzConfigurationFile(f *testing.F) {
	kubeadm, err := os.ReadFile("testdata/kubeadm.yaml")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(string(kubeadm))
	f.Add(head + "mode: ipvs\nipvs: {excludeCIDRs: [10.0.0.0/8], syncPeriod: 1m}\nclusterCIDR: 10.0.0.0/8,fd00::/8")
	f.Add(head + "nodePortAddresses: [primary, localhost]\nhealthzBindAddress: '[::]:1'\nbindAddress: '::'")
	f.Add("kind: Other\n---\n" + head + "iptables: {syncPeriod: soon}")
	f.Fuzz(func(t *testing.T, file string) {
		s, err := resolve(t, "", file)
		if err != nil {
			return
		}
		written, err := yaml.Marshal(s.proxy)
		if err != nil {
			return // --write-config-to reports this
		}
		if _, err := resolve(t, "", string(written)); err != nil {
			t.Fatalf("%v in:\n%s", err, written)
		}
	})
}
