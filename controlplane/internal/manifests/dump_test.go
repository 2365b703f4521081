//go:build long

package manifests

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

// These are as kubectl prints them. Each takes a number, and that number's two bytes.
const (
	dumpedService = `- apiVersion: v1
  kind: Service
  metadata:
    annotations:
      external-dns.alpha.kubernetes.io/hostname: '*.shop-%[1]d.example.com'
      prometheus.io/path: /metrics?format=text&all=1
    creationTimestamp: "2026-01-01T00:00:00Z"
    labels:
      app.kubernetes.io/name: shop-%[1]d
    name: shop-%[1]d
    namespace: default
    resourceVersion: "%[1]d"
    uid: 3f1c2a9e-6b1d-4c55-9f0e-0a1b2c3d4e5f
  spec:
    clusterIP: 10.96.%[2]d.%[3]d
    clusterIPs:
    - 10.96.%[2]d.%[3]d
    internalTrafficPolicy: Cluster
    ipFamilies:
    - IPv4
    ipFamilyPolicy: SingleStack
    ports:
    - name: http
      port: 80
      protocol: TCP
      targetPort: 8080
    selector:
      app.kubernetes.io/name: shop-%[1]d
    sessionAffinity: None
    type: ClusterIP
  status:
    loadBalancer: {}
`
	dumpedSlice = `- addressType: IPv4
  apiVersion: discovery.k8s.io/v1
  endpoints:
  - addresses:
    - 10.1.%[2]d.%[3]d
    conditions:
      ready: true
      serving: true
      terminating: false
    nodeName: node-%[2]d
    targetRef:
      kind: Pod
      name: shop-%[1]d-5f7c9d8b6-abcde
      namespace: default
      uid: 3f1c2a9e-6b1d-4c55-9f0e-0a1b2c3d4e5f
  kind: EndpointSlice
  metadata:
    creationTimestamp: "2026-01-01T00:00:00Z"
    generateName: shop-%[1]d-
    labels:
      endpointslice.kubernetes.io/managed-by: endpointslice-controller.k8s.io
      kubernetes.io/service-name: shop-%[1]d
    name: shop-%[1]d-abcde
    namespace: default
    resourceVersion: "%[1]d"
    uid: 3f1c2a9e-6b1d-4c55-9f0e-0a1b2c3d4e5f
  ports:
  - name: http
    port: 8080
    protocol: TCP
`
)

func TestADumpOfALargeClusterIsWellWithinTheLimits(t *testing.T) {
	const services = 50_000
	var dump strings.Builder
	dump.WriteString("apiVersion: v1\nitems:\n")
	for i := range services {
		fmt.Fprintf(&dump, dumpedService+dumpedSlice, i, i/256, i%256)
	}
	dump.WriteString("kind: List\n")
	t.Logf("the dump has %d MiB", dump.Len()>>20)

	m := manifest{path: filepath.Join(newFolder(t, map[string]string{"dump.yaml": dump.String()}), "dump.yaml")}
	decoded, err := m.decode(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	if len(decoded.Services) != services || len(decoded.Slices) != services || len(decoded.Warnings) != 0 {
		t.Errorf("got %d Services, %d slices and %d warnings", len(decoded.Services), len(decoded.Slices), len(decoded.Warnings))
	}
}
