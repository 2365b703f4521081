package preflight

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cliflag "k8s.io/component-base/cli/flag"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/switchyard-proxy/switchyard/internal/cli/kube"
	"github.com/switchyard-proxy/switchyard/internal/proxyconfig"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// settings are those of one DaemonSet of kube-proxy.
type settings struct {
	*kubeproxy.KubeProxyConfiguration
	idleFlags []string
	byFlag    bool
}

// checkSettings also returns the mode that the agents would have: the one given, or else the installed agents', or else kube-proxy's.
func checkSettings(ctx context.Context, cluster *kube.Cluster, mode kubeproxy.ProxyMode) (_ kubeproxy.ProxyMode, findings []*pb.Finding) {
	installed := installedConfig(ctx, cluster)
	if installed != nil && mode != "" && mode != installed.Mode {
		installed = nil
	} else if installed != nil {
		mode = installed.Mode
	}
	sets, err := cluster.KubeProxySets(ctx)
	if err != nil {
		return mode, []*pb.Finding{survey.Settings.Failure(err)}
	} else if len(sets) == 0 {
		return mode, []*pb.Finding{survey.Settings.Warning(survey.Text{
			Cause:  "kube-system has no DaemonSet of kube-proxy",
			Advice: "If kube-proxy runs in another way, put its settings in agent.config, and stop it yourself on each node that has an agent.",
		})}
	}
	for _, set := range sets {
		theirs, err := readSettings(ctx, cluster, set)
		if err != nil {
			findings = append(findings, survey.Settings.Warning(survey.Text{
				Cause: fmt.Sprintf("the settings of the DaemonSet %s cannot be read", set.Name), Detail: err.Error(),
				Advice: "Put them in agent.config, and set agent.inheritConfig=false. `switchyard diff` shows whether any is missing.",
			}))
			continue
		}
		mode = cmp.Or(mode, theirs.Mode)
		findings = append(findings, theirs.describe(mode))
		if installed != nil {
			theirs = settings{KubeProxyConfiguration: installed}
		}
		theirs.Mode = mode
		for _, warning := range proxyconfig.Ignored(theirs.KubeProxyConfiguration, theirs.idleFlags, theirs.byFlag) {
			findings = append(findings, survey.Settings.Warning(survey.Text{Cause: warning, Advice: "If you rely on one of them, see what takes its place in docs/configuration.md."}))
		}
	}
	return mode, findings
}

func (s settings) describe(agentMode kubeproxy.ProxyMode) *pb.Finding {
	text := survey.Text{Cause: fmt.Sprintf("kube-proxy's mode is %s, and the agents' would be %s", s.Mode, agentMode)}
	switch from, to := s.Mode == proxyconfig.IPVS, agentMode == proxyconfig.IPVS; {
	case to && !from:
		text.Advice = "A move into IPVS can break open connections, and so can the way back. Drain each node first, and pass --ignore=settings."
		return survey.Settings.Problem(text)
	case to:
		text.Advice = "Kubernetes is removing its IPVS mode. Switchyard's stays supported, and a move to nftables mode needs no drain either."
	case from:
		text.Advice = "Open connections outlast the move, but a rollback into IPVS can break them."
	}
	return survey.Settings.Note(text)
}

// installedConfig returns the configuration that the chart has given the agents, or nil.
func installedConfig(ctx context.Context, cluster *kube.Cluster) *kubeproxy.KubeProxyConfiguration {
	set, _ := cluster.OwnSet(ctx, kube.AgentSet) // without it, kube-proxy's settings are the best guess
	if set == nil {
		return nil
	}
	config, _, _ := proxyconfig.Decode([]byte(set.Spec.Template.Annotations["switchyard/config"]))
	return config
}

func readSettings(ctx context.Context, cluster *kube.Cluster, set *appsv1.DaemonSet) (settings, error) {
	pod := &set.Spec.Template.Spec
	container, args := commandLine(pod)
	s := settings{KubeProxyConfiguration: &kubeproxy.KubeProxyConfiguration{}}
	proxyconfig.SetDefaults(s.KubeProxyConfiguration)
	flags, idle := proxyconfig.FieldedFlags(s.KubeProxyConfiguration), proxyconfig.IdleFlags()
	file := flags.String("config", "", "")
	flags.Var(cliflag.NewMapStringBool(&s.FeatureGates), "feature-gates", "")
	flags.AddFlagSet(idle)
	flags.SetNormalizeFunc(cliflag.WordSepNormalizeFunc)
	flags.SetOutput(io.Discard)
	flags.ParseErrorsAllowlist = pflag.ParseErrorsAllowlist{UnknownFlags: true}
	if err := flags.Parse(args); err != nil {
		return s, err
	}
	s.idleFlags, s.byFlag = proxyconfig.Given(idle), *file == ""
	if s.byFlag {
		proxyconfig.CompleteFromFlags(s.KubeProxyConfiguration)
		proxyconfig.SetDefaults(s.KubeProxyConfiguration)
		return s, nil
	}
	content, err := mountedFile(ctx, cluster, set, container, *file)
	if err == nil {
		s.KubeProxyConfiguration, _, err = proxyconfig.Decode([]byte(content))
	}
	if err != nil {
		return s, fmt.Errorf("%s: %w", *file, err)
	}
	return s, nil
}

// commandLine returns kube-proxy's container and its arguments, also from within a script of sh -c.
func commandLine(pod *corev1.PodSpec) (*corev1.Container, []string) {
	container := &pod.Containers[max(slices.IndexFunc(pod.Containers, func(c corev1.Container) bool { return c.Name == "kube-proxy" }), 0)]
	words := slices.Concat(container.Command, container.Args)
	if i := slices.Index(words, "-c"); i >= 0 && i+1 < len(words) {
		words = strings.Fields(strings.NewReplacer("\\\n", " ", `"`, "", "'", "").Replace(words[i+1]))
	}
	return container, words[slices.IndexFunc(words, func(word string) bool { return path.Base(word) == "kube-proxy" })+1:]
}

// mountedFile reads a file that a container has from a ConfigMap.
func mountedFile(ctx context.Context, cluster *kube.Cluster, set *appsv1.DaemonSet, container *corev1.Container, file string) (string, error) {
	for _, mount := range container.VolumeMounts {
		key, mounted := strings.CutPrefix(path.Clean(file)+"/", path.Clean(mount.MountPath)+"/")
		volumes := set.Spec.Template.Spec.Volumes
		i := slices.IndexFunc(volumes, func(v corev1.Volume) bool { return v.Name == mount.Name && v.ConfigMap != nil })
		if !mounted || i < 0 {
			continue
		}
		key = path.Join(mount.SubPath, key)
		for _, item := range volumes[i].ConfigMap.Items {
			if item.Path == key {
				key = item.Key
				break
			}
		}
		configMap, err := cluster.Core.ConfigMaps(set.Namespace).Get(ctx, volumes[i].ConfigMap.Name, metav1.GetOptions{})
		if err != nil {
			return "", err
		}
		if content, found := configMap.Data[key]; found {
			return content, nil
		}
	}
	return "", errors.New("it does not come from a ConfigMap")
}
