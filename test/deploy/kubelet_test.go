//go:build integration

package deploy

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
)

// pod does for one pod on the host network what a kubelet would. It fails the
// test on any part of a spec that it has been asked to follow and cannot.
type pod struct {
	*corev1.Pod
	t    *testing.T
	api  *apiserver.Server
	node *lab.Node
	// process is that of its one container.
	process *lab.Process
}

// startPod creates the pod, runs its init containers, and starts its container.
func startPod(t *testing.T, api *apiserver.Server, node *lab.Node, namespace string, template corev1.PodTemplateSpec) *pod {
	t.Helper()
	object := &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
	object.GenerateName, object.Spec.NodeName = template.Spec.Containers[0].Name+"-", node.Name
	object, err := api.Client.CoreV1().Pods(namespace).Create(t.Context(), object, metav1.CreateOptions{})
	harness.Must(t, err)
	if !object.Spec.HostNetwork || len(object.Spec.Containers) != 1 {
		t.Fatalf("%s must be one container on the host network", object.Name)
	}
	registered, err := api.Client.CoreV1().Nodes().Get(t.Context(), node.Name, metav1.GetOptions{})
	harness.Must(t, err)
	if len(registered.Status.Addresses) > 0 {
		object.Status.PodIP = node.IP[lab.IPv4].String()
	}
	p := &pod{Pod: object, t: t, api: api, node: node}
	for _, spec := range p.Spec.InitContainers {
		harness.Must(t, p.start(spec).Wait(t.Context()))
	}
	p.process = p.start(p.Spec.Containers[0])
	return p
}

// awaitProbes waits until the readiness and liveness probes pass.
func (p *pod) awaitProbes() {
	p.t.Helper()
	for _, probe := range []*corev1.Probe{p.Spec.Containers[0].ReadinessProbe, p.Spec.Containers[0].LivenessProbe} {
		// With neither a host nor a pod IP, a kubelet dials ":PORT", which is the local system.
		host := cmp.Or(probe.HTTPGet.Host, p.Status.PodIP, loopback.String())
		harness.Eventually(p.t, func() error {
			_, err := p.node.GetOK(p.t.Context(), fmt.Sprintf("http://%s:%d%s", host, probe.HTTPGet.Port.IntVal, probe.HTTPGet.Path))
			return err
		})
	}
}

// port returns the address of one of the container's ports.
func (p *pod) port(name string) string {
	ports := p.Spec.Containers[0].Ports
	port := ports[slices.IndexFunc(ports, func(port corev1.ContainerPort) bool { return port.Name == name })]
	return p.node.Addr(uint16(port.ContainerPort)).String()
}

func (p *pod) start(spec corev1.Container) *lab.Process {
	p.t.Helper()
	security := spec.SecurityContext
	c := container{
		Root: p.folder(nil),
		// As in any pod, these lead to the ClusterIP, which nothing forwards yet.
		Env:  []string{"KUBERNETES_SERVICE_HOST=" + lab.ServiceRange.Nth(1)[lab.IPv4].String(), "KUBERNETES_SERVICE_PORT=443"},
		User: int(ptr.Deref(security.RunAsUser, 0)), Group: int(ptr.Deref(security.RunAsGroup, 0)),
		Privileged: ptr.Deref(security.Privileged, false), ReadOnly: ptr.Deref(security.ReadOnlyRootFilesystem, false),
		NoEscalation: !ptr.Deref(security.AllowPrivilegeEscalation, true),
	}
	if !c.Privileged {
		c.Capabilities = p.capabilities(security.Capabilities)
	}
	var references []string
	for _, variable := range spec.Env {
		value := variable.Value
		switch from := variable.ValueFrom; {
		case from == nil:
		case from.ResourceFieldRef != nil && from.ResourceFieldRef.Resource == "requests.cpu":
			value = fmt.Sprint(spec.Resources.Requests.Cpu().Value()) // which rounds up, as the kubelet does
		default:
			value = p.field(from.FieldRef.FieldPath)
		}
		c.Env, references = append(c.Env, variable.Name+"="+value), append(references, "$("+variable.Name+")", value)
	}
	for _, arg := range slices.Concat(spec.Command, spec.Args) {
		c.Args = append(c.Args, strings.NewReplacer(references...).Replace(arg))
	}

	name, _, _ := strings.Cut(spec.Image, ":")
	program, err := lab.FindSwitchyardProgram(name)
	harness.Must(p.t, err)
	c.Mounts = []mount{{filepath.Dir(program), "/usr/local/bin", true}}
	for _, m := range spec.VolumeMounts {
		volume := p.Spec.Volumes[slices.IndexFunc(p.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == m.Name })]
		c.Mounts = append(c.Mounts, mount{p.volume(volume), m.MountPath, m.ReadOnly})
	}
	if ptr.Deref(p.Spec.AutomountServiceAccountToken, true) {
		account := p.folder(map[string]string{"token": p.token(), "ca.crt": string(p.api.CA), "namespace": p.Namespace})
		c.Mounts = append(c.Mounts, mount{account, "/var/run/secrets/kubernetes.io/serviceaccount", true})
	}

	self, err := os.Executable()
	harness.Must(p.t, err)
	encoded, err := json.Marshal(c)
	harness.Must(p.t, err)
	cmd := p.node.Command(self, asContainer, string(encoded))
	if cmd.SysProcAttr = (&syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS}); !p.Spec.HostPID {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWPID
	}
	process, err := p.node.Start(cmd)
	harness.Must(p.t, err)
	process.Name = spec.Name
	return process
}

func (p *pod) capabilities(spec *corev1.Capabilities) (numbers []int) {
	if spec == nil || !slices.Contains(spec.Drop, "ALL") {
		p.t.Fatalf("%s keeps the runtime's default capabilities", p.Name)
	}
	for _, name := range spec.Add {
		number, known := map[corev1.Capability]int{"NET_ADMIN": unix.CAP_NET_ADMIN, "NET_RAW": unix.CAP_NET_RAW}[name]
		if !known {
			p.t.Fatalf("%s asks for the capability %s", p.Name, name)
		}
		numbers = append(numbers, number)
	}
	return numbers
}

func (p *pod) field(path string) string {
	// status.hostIP is left out, because a kubelet fails on it while its Node has no address.
	fields := map[string]string{"spec.nodeName": p.node.Name, "metadata.name": p.Name, "status.podIP": p.Status.PodIP}
	for key, value := range p.Annotations {
		fields["metadata.annotations['"+key+"']"] = value
	}
	value, known := fields[path]
	if !known {
		p.t.Fatalf("%s has no field %s", p.Name, path)
	}
	return value
}

// hostPath returns where one of the node's own files is kept.
func hostPath(node *lab.Node, path string) string { return filepath.Join(node.Dir, "host", path) }

// volume returns the file or folder to mount.
func (p *pod) volume(volume corev1.Volume) string {
	files := map[string]string{}
	switch {
	case volume.HostPath != nil:
		path := hostPath(p.node, volume.HostPath.Path)
		if *volume.HostPath.Type == corev1.HostPathFileOrCreate {
			harness.Must(p.t, os.MkdirAll(filepath.Dir(path), 0o755))
			harness.Must(p.t, os.WriteFile(path, nil, 0o644))
		} else {
			harness.Must(p.t, os.MkdirAll(path, 0o755))
		}
		return path
	case volume.DownwardAPI != nil:
		for _, item := range volume.DownwardAPI.Items {
			files[item.Path] = p.field(item.FieldRef.FieldPath)
		}
	case volume.Projected != nil:
		for _, source := range volume.Projected.Sources {
			if token := source.ServiceAccountToken; token != nil {
				files[token.Path] = p.token(token.Audience)
				continue
			}
			configMap, err := p.api.Client.CoreV1().ConfigMaps(p.Namespace).Get(p.t.Context(), source.ConfigMap.Name, metav1.GetOptions{})
			harness.Must(p.t, err)
			for key, content := range configMap.Data {
				files[key] = content
			}
		}
	default:
		p.t.Fatalf("the volume %s is of an unknown kind", volume.Name)
	}
	return p.folder(files)
}

func (p *pod) token(audiences ...string) string {
	issued, err := p.api.Client.CoreV1().ServiceAccounts(p.Namespace).CreateToken(p.t.Context(), p.Spec.ServiceAccountName,
		&authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
			Audiences: audiences, BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: p.Name},
		}}, metav1.CreateOptions{})
	harness.Must(p.t, err)
	return issued.Status.Token
}

func (p *pod) folder(files map[string]string) string {
	dir, err := os.MkdirTemp(p.node.Dir, p.Name)
	harness.Must(p.t, err)
	harness.Must(p.t, os.Chmod(dir, 0o755))
	for name, content := range files {
		harness.Must(p.t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return dir
}
