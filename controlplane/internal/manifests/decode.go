package manifests

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	strictjson "sigs.k8s.io/json"

	"github.com/switchyard-proxy/switchyard/internal/documents"
)

// maxListDepth bounds lists within lists, since each level holds a copy of the one below.
const maxListDepth = 10

var errNoKind = errors.New("an object has no kind or no apiVersion; is the file cut short?")

// apiObjects is a manifest's objects of the four kinds in use, with the API's defaults applied.
type apiObjects struct {
	Services     []*corev1.Service
	Slices       []*discoveryv1.EndpointSlice
	Nodes        []*corev1.Node
	ServiceCIDRs []*networkingv1.ServiceCIDR
	// Warnings name what was passed over.
	Warnings []string
}

// decode reads YAML or JSON: any number of documents, each an object, a list
// of any kind or an array. It fails if the API would refuse one of our kinds.
func decode(content []byte) (*apiObjects, error) {
	decoded := &apiObjects{}
	for document, err := range documents.Read(content) {
		if err == nil {
			err = decoded.add(document, metav1.TypeMeta{}, 0)
		}
		if err != nil {
			return nil, err
		}
	}
	return decoded, nil
}

// add takes in one value. The items of a typed list have their type implied.
func (o *apiObjects) add(value json.RawMessage, implied metav1.TypeMeta, listDepth int) error {
	var head struct {
		metav1.TypeMeta
		Items json.RawMessage `json:"items"`
	}
	switch value[0] {
	case 'n':
		return nil
	case '[':
		head.Kind, head.Items = "List", value
	case '{':
		if err := strictjson.UnmarshalCaseSensitivePreserveInts(value, &head); err != nil {
			return err
		}
	default:
		return fmt.Errorf("%.40s is not a Kubernetes object", value)
	}
	kind, version := cmp.Or(head.Kind, implied.Kind), cmp.Or(head.APIVersion, implied.APIVersion)
	if itemKind, isList := strings.CutSuffix(kind, "List"); isList && len(head.Items) > 0 {
		if listDepth == maxListDepth {
			return fmt.Errorf("its lists nest deeper than the limit of %d levels", maxListDepth)
		}
		var items []json.RawMessage
		if err := json.Unmarshal(head.Items, &items); err != nil {
			return fmt.Errorf("items: %w", err)
		}
		for _, item := range items {
			if err := o.add(item, metav1.TypeMeta{Kind: itemKind, APIVersion: version}, listDepth+1); err != nil {
				return err
			}
		}
		return nil
	}
	switch version + " " + kind {
	case "v1 Service":
		return decodeInto(&o.Services, o, kind, value, completeService)
	case "discovery.k8s.io/v1 EndpointSlice":
		return decodeInto(&o.Slices, o, kind, value, completeSlice)
	case "v1 Node":
		return decodeInto(&o.Nodes, o, kind, value, completeClusterScoped[*corev1.Node])
	case "networking.k8s.io/v1 ServiceCIDR":
		return decodeInto(&o.ServiceCIDRs, o, kind, value, completeClusterScoped[*networkingv1.ServiceCIDR])
	case "v1 Endpoints":
		o.passOver(kind, value, "only EndpointSlices are read, so write its addresses as one")
		return nil
	case "networking.k8s.io/v1alpha1 ServiceCIDR", "networking.k8s.io/v1beta1 ServiceCIDR":
		o.passOver(kind, value, "only the apiVersion networking.k8s.io/v1 is read")
		return nil
	}
	return checkOtherKind(kind, version)
}

// passOver warns of an object that would affect forwarding in a cluster, and does not here.
func (o *apiObjects) passOver(kind string, value json.RawMessage, why string) {
	var object metav1.PartialObjectMetadata
	_ = json.Unmarshal(value, &object) // the warning can do without a name
	o.Warnings = append(o.Warnings, describe(kind, &object)+": "+why)
}

func describe(kind string, object metav1.Object) string {
	return fmt.Sprintf("%s %q", kind, strings.TrimPrefix(object.GetNamespace()+"/"+object.GetName(), "/"))
}

var (
	// ourKinds has the apiVersion of each kind that is read.
	ourKinds = map[string]string{"Service": "v1", "Node": "v1", "EndpointSlice": "discovery.k8s.io/v1", "ServiceCIDR": "networking.k8s.io/v1"}
	kindName = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9-]*$`)
)

// checkOtherKind keeps a misspelling of one of our kinds from being passed over as somebody else's.
func checkOtherKind(kind, version string) error {
	switch {
	case kind == "" || version == "":
		return errNoKind
	case !kindName.MatchString(kind):
		return fmt.Errorf("%.60q is not the name of a kind", kind)
	}
	// Other API groups have a Service or a Node of their own.
	group, _, grouped := strings.Cut(version, "/")
	for ours, ourVersion := range ourKinds {
		if strings.EqualFold(kind, ours) && (!grouped || !strings.Contains(group, ".") || ours == "EndpointSlice") {
			return fmt.Errorf("an object has kind %q and apiVersion %.60q, not %s and %s", kind, version, ours, ourVersion)
		}
	}
	return nil
}

func decodeInto[T any, O interface {
	*T
	metav1.Object
}](list *[]O, o *apiObjects, kind string, value json.RawMessage, complete func(O) (warning string, _ error)) error {
	decoded := O(new(T))
	unknownFields, err := strictjson.UnmarshalStrict(value, decoded)
	var warning string
	if err == nil {
		warning, err = complete(decoded)
	}
	what := describe(kind, decoded)
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	for _, field := range unknownFields {
		o.Warnings = append(o.Warnings, what+": "+field.Error())
	}
	if warning != "" {
		o.Warnings = append(o.Warnings, what+": "+warning)
	}
	*list = append(*list, decoded)
	return nil
}
