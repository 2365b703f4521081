package cli

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// serviceKinds are kubectl's ways to write the kind.
var serviceKinds = []string{"service", "services", "svc"}

// serviceName returns the NAME of service/NAME, or of a bare NAME.
func serviceName(argument string) (string, error) {
	kind, name, hasKind := strings.Cut(argument, "/")
	if !hasKind {
		kind, name = serviceKinds[0], argument
	}
	if !slices.Contains(serviceKinds, strings.ToLower(kind)) || len(validation.IsDNS1123Label(name)) > 0 {
		return "", fmt.Errorf("%q is not a Service: write service/NAME, and give its namespace with -n", argument)
	}
	return name, nil
}

// service returns the namespace/name that an argument stands for.
func (c call) service(argument string) (string, error) {
	name, err := serviceName(argument)
	if err != nil {
		return "", err
	}
	namespace, err := c.serviceNamespace()
	return namespace + "/" + name, err
}

func (c call) serviceNamespace() (string, error) {
	if c.namespace != "" {
		return c.namespace, nil
	}
	return c.Namespace()
}

// ownService is that of the replicas.
func (c call) ownService() state.Name { return state.Name(c.options.Service) }
