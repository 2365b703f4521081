package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/switchyard-proxy/switchyard/internal/documents"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

const (
	endpointsPerService = 10
	// endpointsPerSlice is the EndpointSlice controller's default.
	endpointsPerSlice = 100
	// podNodes is the number of nodes over which pods are spread.
	podNodes = 1000
	// The usual range of NodePorts is too small for the largest mix.
	firstNodePort = 12000
	nodePortRange = "12000-32767"
)

// workload is the objects that a cluster holds while it is measured.
type workload struct {
	name string
	// build returns Services and slices. Their pods do not exist.
	build func(*builder) []objects.Object
	// explained names the Service that explain is asked about; by default it is the probed one.
	explained string
}

func newService(name string) *objects.Service { return objects.NewService(name).Families(lab.IPv4) }

// builder makes up objects. Its seed fixes them all.
type builder struct {
	random          *rand.Rand
	pods, nodePorts uint32
	// still has objects of the workload that churn leaves alone.
	still []objects.Object
}

// nodePort returns a number from nodePortRange that no other Service has.
func (b *builder) nodePort() int32 {
	b.nodePorts++
	return firstNodePort + int32(b.nodePorts)
}

// pod returns an endpoint, as full as the EndpointSlice controller writes one.
func (b *builder) pod() discoveryv1.Endpoint {
	b.pods++
	n := b.pods
	return discoveryv1.Endpoint{
		Addresses:  []string{netip.AddrFrom4([4]byte{10, 128 + byte(n>>16), byte(n >> 8), byte(n)}).String()},
		Conditions: discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)},
		NodeName:   new(simulated.NodeName(int(n % podNodes))),
		Zone:       new(fmt.Sprint("zone-", n%3)),
		TargetRef: &corev1.ObjectReference{
			Kind: "Pod", Namespace: metav1.NamespaceDefault, Name: fmt.Sprintf("workload-5d8f7c9b6d-%05x", n),
			UID: types.UID(fmt.Sprintf("%08x-0000-4000-8000-%012x", n*2654435761, uint64(n)*0x9e3779b97f)),
		},
	}
}

// back returns a Service, and slices with so many pods in each of its families.
func (b *builder) back(service *objects.Service, count int) []objects.Object {
	all := []objects.Object{service}
	for group := 0; count > 0; group++ {
		slice := service.Slice(fmt.Sprint(group), lab.IPv4)
		for ; count > 0 && len(slice.Endpoints) < endpointsPerSlice; count-- {
			slice.Endpoints = append(slice.Endpoints, b.pod())
		}
		all = append(all, slice)
		if len(service.Spec.IPFamilies) > 1 {
			twin := service.Slice(fmt.Sprint(group), lab.IPv6)
			for _, endpoint := range slice.DeepCopy().Endpoints {
				endpoint.Addresses[0] = netip.MustParseAddr("fd00:128::" + endpoint.Addresses[0]).String()
				twin.Endpoints = append(twin.Endpoints, endpoint)
			}
			all = append(all, twin)
		}
	}
	return all
}

// fromDump returns a real cluster's objects. They get new ClusterIPs and
// NodePorts, and namespaces of their own.
func fromDump(path string) (workload, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return workload{}, err
	}
	var all []objects.Object
	for document, err := range documents.Read(content) {
		if err == nil {
			err = collect(document, &all)
		}
		if err != nil {
			return workload{}, err
		}
	}
	if len(slices.DeleteFunc(slicesIn(all), lacksEndpoints)) == 0 {
		return workload{}, errors.New("it has no EndpointSlice with endpoints: make it with kubectl get services,endpointslices -A -o yaml")
	}
	return workload{name: filepath.Base(path), build: func(*builder) []objects.Object { return all }}, nil
}

func lacksEndpoints(slice *discoveryv1.EndpointSlice) bool {
	_, headless := slice.Labels[corev1.IsHeadlessService]
	return headless || len(slice.Endpoints) == 0
}

func collect(document json.RawMessage, all *[]objects.Object) error {
	var head struct {
		metav1.TypeMeta
		Metadata metav1.ObjectMeta
		Items    []json.RawMessage
	}
	err := json.Unmarshal(document, &head)
	if err != nil {
		return fmt.Errorf("%.40q is not a Kubernetes object: %w", document, err)
	}
	meta := metav1.ObjectMeta{Namespace: fmt.Sprintf("%.58sx", "r-"+head.Metadata.Namespace), Name: head.Metadata.Name, Labels: head.Metadata.Labels}
	switch head.APIVersion + " " + head.Kind {
	case "v1 Service":
		var service corev1.Service
		err = json.Unmarshal(document, &service)
		spec := &service.Spec
		if service.ObjectMeta, spec.HealthCheckNodePort = meta, 0; spec.ClusterIP != corev1.ClusterIPNone {
			readdress(spec)
		}
		for i := range spec.Ports {
			spec.Ports[i].NodePort = 0
		}
		*all = append(*all, &service)
	case "discovery.k8s.io/v1 EndpointSlice":
		var slice discoveryv1.EndpointSlice
		err = json.Unmarshal(document, &slice)
		slice.ObjectMeta = meta
		*all = append(*all, &slice)
	}
	for _, item := range head.Items {
		err = errors.Join(err, collect(item, all))
	}
	return err
}

// readdress takes ClusterIPs from the lab's pool. The API server might pick those
// that the lab's own Services will ask for.
func readdress(spec *corev1.ServiceSpec) {
	if spec.Type == corev1.ServiceTypeExternalName {
		return
	}
	families := []lab.Family{lab.IPv4}
	if len(spec.IPFamilies) > 0 {
		families = nil
		for _, family := range spec.IPFamilies {
			families = append(families, map[corev1.IPFamily]lab.Family{corev1.IPv4Protocol: lab.IPv4, corev1.IPv6Protocol: lab.IPv6}[family])
		}
	}
	fresh := objects.NewService("").Families(families...).Spec
	spec.ClusterIP, spec.ClusterIPs, spec.IPFamilies, spec.IPFamilyPolicy = fresh.ClusterIP, fresh.ClusterIPs, fresh.IPFamilies, fresh.IPFamilyPolicy
}
