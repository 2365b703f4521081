//go:build integration

package deploy

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/documents"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
)

// startAPIServer starts a cluster with nothing else in it.
func startAPIServer(t *testing.T) *apiserver.Server {
	return harness.New(t, harness.Options{Replicas: harness.NoReplicas}).API
}

// helm runs a verb on the release in a cluster.
func helm(t *testing.T, api *apiserver.Server, verb string, args ...string) (string, error) {
	return run(t, "helm", append([]string{verb, "switchyard", "--namespace=" + namespace, "--kubeconfig=" + api.Kubeconfig}, args...)...)
}

func mustHelm(t *testing.T, api *apiserver.Server, verb string, args ...string) string {
	t.Helper()
	output, err := helm(t, api, verb, args...)
	if err != nil {
		t.Fatalf("helm %s %v: %v\n%s", verb, args, err, output)
	}
	return output
}

// workload returns a DaemonSet or a Deployment of a manifest, which keep their pods in the same field.
func workload(t *testing.T, manifest, name string) *appsv1.DaemonSet {
	t.Helper()
	for document, err := range documents.Read([]byte(manifest)) {
		harness.Must(t, err)
		var head metav1.PartialObjectMetadata
		harness.Must(t, json.Unmarshal(document, &head))
		if head.APIVersion == "apps/v1" && head.Name == name {
			var set appsv1.DaemonSet
			harness.Must(t, json.Unmarshal(document, &set))
			return &set
		}
	}
	t.Fatalf("there is no %s in %.300s", name, manifest)
	return nil
}

// flagOf returns the value of a flag of a workload's container.
func flagOf(t *testing.T, set *appsv1.DaemonSet, name string) string {
	t.Helper()
	args := set.Spec.Template.Spec.Containers[0].Args
	i := slices.IndexFunc(args, func(arg string) bool { return strings.HasPrefix(arg, name+"=") })
	if i < 0 {
		t.Fatalf("%s has no %s in %v", set.Name, name, args)
	}
	return strings.TrimPrefix(args[i], name+"=")
}

func configOf(set *appsv1.DaemonSet) string {
	return set.Spec.Template.Annotations["switchyard/config"]
}
