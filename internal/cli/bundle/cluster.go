package bundle

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/switchyard-proxy/switchyard/internal/cli/kube"
)

const (
	ownPods   = "app.kubernetes.io/name=switchyard"
	logLines  = 5000
	maxEvents = 2000
	// execTimeout bounds the making of one node's own bundle.
	execTimeout = 3 * time.Minute
)

// Cluster adds what the API server has, with the user's own rights.
type Cluster struct {
	*Archive
	*kube.Cluster
	Config *rest.Config
}

func (c Cluster) namespace() string {
	namespace, _ := c.OwnService.Split()
	return namespace
}

// Overview adds the settings, the Events, and each replica's log and metrics.
func (c Cluster) Overview(ctx context.Context) {
	c.Add(ctx, "kubernetes-version.txt", func(ctx context.Context, out io.Writer) error {
		version, err := c.Version(ctx)
		if err == nil {
			fmt.Fprintln(out, version)
		}
		return err
	})
	c.addJSON(ctx, "settings/controlplane.json", func(ctx context.Context) (any, error) {
		d, err := c.Apps.Deployments(c.namespace()).Get(ctx, "switchyard-controlplane", metav1.GetOptions{})
		return appsv1.Deployment{ObjectMeta: bare(d.ObjectMeta), Spec: appsv1.DeploymentSpec{Replicas: d.Spec.Replicas, Template: template(d.Spec.Template)}, Status: d.Status}, err
	})
	c.addJSON(ctx, "settings/agent.json", func(ctx context.Context) (any, error) {
		d, err := c.Apps.DaemonSets(c.namespace()).Get(ctx, kube.AgentSet, metav1.GetOptions{})
		return appsv1.DaemonSet{ObjectMeta: bare(d.ObjectMeta), Spec: appsv1.DaemonSetSpec{Template: template(d.Spec.Template)}, Status: d.Status}, err
	})
	c.addEvents(ctx, "events/switchyard.txt", metav1.NamespaceAll, fields.OneTermEqualSelector("reportingComponent", "switchyard"))
	c.addEvents(ctx, "events/warnings.txt", c.namespace(), fields.OneTermEqualSelector("type", corev1.EventTypeWarning))
	for _, pod := range c.pods(ctx, "replicas", "controlplane", fields.Everything()) {
		prefix := "replicas/" + pod.Name + "/"
		c.addPod(ctx, prefix, pod)
		for _, port := range pod.Spec.Containers[0].Ports {
			if port.Name == "http" {
				c.addStream(ctx, prefix+"metrics.txt", c.Core.Pods(pod.Namespace).ProxyGet("http", pod.Name, fmt.Sprint(port.ContainerPort), "/metrics", nil))
			}
		}
	}
}

// Node adds the logs of a node's agent, and the bundle that the agent's pod makes of the node.
func (c Cluster) Node(ctx context.Context, prefix, node string) {
	for _, pod := range c.pods(ctx, prefix+"agent", "agent", fields.OneTermEqualSelector("spec.nodeName", node)) {
		c.addPod(ctx, prefix+pod.Name+"/", pod)
		packed := &limitedBuffer{limit: MaxTotalBytes}
		err := c.exec(ctx, pod, packed, "switchyard", "bundle", "--local", "--logs=false", "-")
		if err == nil {
			err = c.include(ctx, prefix, bytes.NewReader(packed.Bytes()))
		}
		if err != nil {
			c.Miss(prefix+"kernel", fmt.Errorf("%w; run `switchyard bundle --local FILE.tar.gz` on that node", err))
		}
	}
}

func (c Cluster) pods(ctx context.Context, name, component string, where fields.Selector) []corev1.Pod {
	list, err := c.Core.Pods(c.namespace()).List(ctx, metav1.ListOptions{LabelSelector: ownPods + ",app.kubernetes.io/component=" + component, FieldSelector: where.String()})
	if err == nil && len(list.Items) == 0 {
		err = errors.New("there is no such pod in the namespace " + c.namespace())
	}
	if err != nil {
		c.Miss(name, err)
	}
	return list.Items
}

func (c Cluster) addPod(ctx context.Context, prefix string, pod corev1.Pod) {
	c.addJSON(ctx, prefix+"status.json", func(context.Context) (any, error) { return pod.Status, nil })
	for _, container := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		logs := func(previous bool) rest.ResponseWrapper {
			return c.Core.Pods(pod.Namespace).GetLogs(pod.Name, &corev1.PodLogOptions{Container: container.Name, Previous: previous, TailLines: new(int64(logLines))})
		}
		if c.addStream(ctx, prefix+container.Name+".log", logs(false)); container.RestartCount > 0 {
			c.addStream(ctx, prefix+container.Name+".previous.log", logs(true))
		}
	}
}

func (c Cluster) addStream(ctx context.Context, name string, request rest.ResponseWrapper) {
	c.Add(ctx, name, func(ctx context.Context, out io.Writer) error {
		stream, err := request.Stream(ctx)
		if err != nil {
			return err
		}
		defer stream.Close()
		_, err = io.Copy(out, stream)
		return err
	})
}

func (c Cluster) addJSON(ctx context.Context, name string, get func(context.Context) (any, error)) {
	c.Add(ctx, name, func(ctx context.Context, out io.Writer) error {
		value, err := get(ctx)
		if err != nil {
			return err
		}
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		return encoder.Encode(value)
	})
}

func (c Cluster) addEvents(ctx context.Context, name, namespace string, where fields.Selector) {
	c.Add(ctx, name, func(ctx context.Context, out io.Writer) error {
		list, err := c.Core.Events(namespace).List(ctx, metav1.ListOptions{FieldSelector: where.String(), Limit: maxEvents})
		var lines []string
		for _, e := range list.Items {
			at, about := slices.MaxFunc([]time.Time{e.LastTimestamp.Time, e.EventTime.Time}, time.Time.Compare), e.InvolvedObject
			lines = append(lines, fmt.Sprintf("%s %s %s %s %s/%s %q\n", at.UTC().Format(time.RFC3339), e.Type, e.Reason, about.Kind, about.Namespace, about.Name, e.Message))
		}
		slices.Sort(lines)
		if fmt.Fprint(out, strings.Join(lines, "")); err == nil && list.Continue != "" {
			err = fmt.Errorf("there are more than %d", maxEvents)
		}
		return err
	})
}

// bare leaves out the annotations, one of which may repeat the whole object.
func bare(meta metav1.ObjectMeta) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: meta.Name, Namespace: meta.Namespace, Labels: meta.Labels, Generation: meta.Generation}
}

// template leaves out the values of the variables that are not Switchyard's or Go's, since any may be a secret.
func template(t corev1.PodTemplateSpec) corev1.PodTemplateSpec {
	for _, container := range slices.Concat(t.Spec.InitContainers, t.Spec.Containers) {
		for i, variable := range container.Env {
			known := slices.ContainsFunc([]string{"SWITCHYARD_", "KUBERNETES_SERVICE_", "GOGC", "GOMEMLIMIT", "GOMAXPROCS"}, func(prefix string) bool {
				return strings.HasPrefix(variable.Name, prefix)
			})
			if variable.Value != "" && !known {
				container.Env[i].Value = "REDACTED"
			}
		}
	}
	return corev1.PodTemplateSpec{ObjectMeta: bare(t.ObjectMeta), Spec: t.Spec}
}

func (c Cluster) exec(ctx context.Context, pod corev1.Pod, out io.Writer, command ...string) error {
	url := c.Core.RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("exec").Timeout(0).
		VersionedParams(&corev1.PodExecOptions{Container: "agent", Command: command, Stdout: true, Stderr: true}, scheme.ParameterCodec).URL()
	webSocket, webSocketErr := remotecommand.NewWebSocketExecutor(c.Config, http.MethodGet, url.String())
	plain, plainErr := remotecommand.NewSPDYExecutor(c.Config, http.MethodPost, url)
	executor, err := remotecommand.NewFallbackExecutor(webSocket, plain, httpstream.IsUpgradeFailure)
	if err := errors.Join(webSocketErr, plainErr, err); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, execTimeout)
	defer cancel()
	complaint := &limitedBuffer{limit: MaxFileBytes}
	if err := executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: out, Stderr: complaint}); err != nil {
		return fmt.Errorf("%w %.300s", err, complaint.Bytes())
	}
	return nil
}
