package manifests

import (
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// FuzzDecode checks that agents can read whatever a manifest is allowed to say.
func FuzzDecode(f *testing.F) {
	f.Add(serviceYAML("web") + "  externalIPs: ['010.0.0.2', '::ffff:1.2.3.4']\n  loadBalancerSourceRanges: ['::ffff:8.0.0.0/104']\n" +
		"  sessionAffinity: ClientIP\nstatus: {loadBalancer: {ingress: [{ip: 1.1.1.1}]}}\n---\n" + sliceJSON)
	f.Add(`{"kind":"List","apiVersion":"v1","items":[null,[` + serviceJSON + `]]}`)
	f.Add("{apiVersion: v1, kind: Node, metadata: {name: a}, spec: {podCIDR: 10.1.0.0/24}, status: {addresses: [{type: InternalIP, address: 'fd00::1'}]}}")
	f.Fuzz(func(t *testing.T, content string) {
		decoded, err := decode([]byte(content))
		if err != nil {
			return
		}
		for _, o := range decoded.Services {
			if service := objects.NewService(o); service != nil {
				if spec, err := state.DecodeSpec(service.Spec.Encode()); err != nil || len(spec.Ports) != len(o.Spec.Ports) || len(spec.Families) == 0 {
					t.Fatalf("%+v reaches an agent as %+v, %v", o.Spec, spec, err)
				}
			}
		}
		for _, o := range decoded.Slices {
			if slice := objects.NewSlice(o); slice != nil && len(slice.Endpoints) != len(o.Endpoints) {
				t.Fatalf("of %+v only %+v are used", o.Endpoints, slice.Endpoints)
			}
		}
		for _, o := range decoded.Nodes {
			entry := state.NewEntry(state.Unnamed, objects.NewNode(o, labels.Everything()).Encode(), nil)
			if node, err := (state.Stack{state.Own: entry}).Node(); err != nil || node.Name != o.Name {
				t.Fatalf("%+v reaches an agent as %+v, %v", o, node, err)
			}
		}
	})
}
