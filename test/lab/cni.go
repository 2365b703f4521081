package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// cniDirs are where Debian and the plugins' own releases put them.
var cniDirs = []string{"/usr/lib/cni", "/opt/cni/bin"}

// HostPort is one entry of a container's ports that has a hostPort.
type HostPort struct {
	Protocol      string `json:"protocol"`
	HostIP        string `json:"hostIP,omitempty"`
	HostPort      uint16 `json:"hostPort"`
	ContainerPort uint16 `json:"containerPort"`
}

// AddCNIPod is [Node.AddPod] by the real bridge plugin, which also masquerades what
// leaves the node's pod range. The node must have no other kind of pod.
func (n *Node) AddCNIPod(name string, ports ...uint16) (*Pod, error) {
	h, err := n.lab.newHost(name, n.PodRange.Nth(uint16(n.pods.Add(1)+1)))
	if err != nil {
		return nil, fmt.Errorf("adding pod %s: %w", name, err)
	}
	n.onRemove(h.Remove)
	pod, own := &Pod{Host: h, Node: n}, h.IP.within(n.PodRange)
	pod.cniResult, err = pod.runPlugin("bridge", fmt.Sprintf(`"bridge": %q, "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true,
		"ipam": {"type": "static", "addresses": [{"address": %q, "gateway": %q}, {"address": %q, "gateway": %q}]}`,
		PodBridge, own[IPv4], n.Gateway[IPv4], own[IPv6], n.Gateway[IPv6]))
	if err == nil {
		err = errors.Join(n.Net.Do(func() error { return filterBridges(true) }), h.Serve(ports...))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("adding pod %s: %w", name, err), h.Remove())
	}
	return pod, nil
}

// MapPorts has the real portmap plugin give host ports to a pod from [Node.AddCNIPod].
func (p *Pod) MapPorts(ports ...HostPort) error {
	mappings, err := json.Marshal(ports)
	if err == nil {
		_, err = p.runPlugin("portmap", fmt.Sprintf(`"runtimeConfig": {"portMappings": %s}, "prevResult": %s`, mappings, p.cniResult))
	}
	return err
}

// runPlugin runs a plugin on the pod's node, as a container runtime does, and returns its result.
func (p *Pod) runPlugin(plugin, settings string) (string, error) {
	for _, dir := range cniDirs {
		program, err := exec.LookPath(filepath.Join(dir, plugin))
		if err != nil {
			continue
		}
		cmd := p.Node.Command(program)
		cmd.Stdin = strings.NewReader(fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "lab", "type": %q, %s}`, plugin, settings))
		cmd.Env = append(cmd.Env, "CNI_COMMAND=ADD", "CNI_CONTAINERID="+p.Name, "CNI_IFNAME="+Uplink, "CNI_PATH="+dir,
			fmt.Sprintf("CNI_NETNS=/proc/%d/fd/%d", os.Getpid(), p.Net.Fd()))
		result, err := p.Node.Net.Output(cmd)
		if err != nil {
			return "", fmt.Errorf("%w: %s", err, result)
		}
		return result, nil
	}
	return "", fmt.Errorf("the CNI plugin %s is in none of %v: install containernetworking-plugins", plugin, cniDirs)
}
