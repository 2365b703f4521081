//go:build integration

package deploy

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
)

func TestTheHookIsAddedOnlyWhereItIsWanted(t *testing.T) {
	t.Parallel()
	host := harness.New(t, harness.Options{Source: harness.Manifests, Replicas: harness.NoReplicas}).AddHost("api-server")
	api, err := apiserver.Start(t.Context(), host, "--feature-gates=MutatingAdmissionPolicy=true", "--runtime-config=admissionregistration.k8s.io/v1beta1=true")
	harness.Must(t, err)
	mustHelm(t, api, "install", chart, "--create-namespace", "--set=apiServer="+api.URL, "--set=drain.port=10283,drain.inject=true,drain.minHold=7s")
	labelled := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop", Labels: map[string]string{"switchyard/drain": "on"}}}
	_, err = api.Client.CoreV1().Namespaces().Create(t.Context(), labelled, metav1.CreateOptions{})
	harness.Must(t, err)

	sleep := &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{"sleep", "5"}}}
	hooks := func(namespace string, hostNetwork bool) (described string, _ error) {
		pod, err := api.Client.CoreV1().Pods(namespace).Create(t.Context(), &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: "web"},
			Spec: corev1.PodSpec{HostNetwork: hostNetwork, Containers: []corev1.Container{
				{Name: "plain", Image: "web"},
				{Name: "own", Image: "web", Lifecycle: &corev1.Lifecycle{PreStop: sleep}},
				{Name: "started", Image: "web", Lifecycle: &corev1.Lifecycle{PostStart: sleep}},
			}},
		}, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if err != nil {
			return "", err
		}
		for _, c := range pod.Spec.Containers {
			if described += " " + c.Name; c.Lifecycle != nil && c.Lifecycle.PreStop != nil && c.Lifecycle.PreStop.HTTPGet != nil {
				described += "=" + c.Lifecycle.PreStop.HTTPGet.Port.String() + c.Lifecycle.PreStop.HTTPGet.Path
			}
			if c.Lifecycle != nil && c.Lifecycle.PostStart != nil {
				described += "+start"
			}
		}
		return described, nil
	}
	for _, c := range []struct {
		namespace   string
		hostNetwork bool
		want        string
	}{
		{"shop", false, " plain=10283/drain?min=7s own started=10283/drain?min=7s+start"},
		{"shop", true, " plain own started+start"},
		{"default", false, " plain own started+start"},
	} {
		harness.Eventually(t, func() error {
			got, err := hooks(c.namespace, c.hostNetwork)
			if err == nil && got != c.want {
				err = fmt.Errorf("%+v: got %q", c, got)
			}
			return err
		})
	}
}
