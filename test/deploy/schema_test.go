//go:build integration

package deploy

import (
	"cmp"
	"encoding/json"
	"maps"
	"reflect"
	"strings"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
	"sigs.k8s.io/yaml"

	"github.com/switchyard-proxy/switchyard/test/harness"
)

type schema = map[string]any

// schemaOf returns the JSON schema of a Go type. Any field may be null, as in kubeadm's file.
func schemaOf(goType reflect.Type) schema {
	of := func(types ...any) schema { return schema{"type": append(types, "null")} }
	switch {
	case goType.Kind() == reflect.Pointer:
		return schemaOf(goType.Elem())
	case goType == reflect.TypeFor[kubeproxy.ProxyMode]():
		return schema{"enum": []any{"", "auto", "iptables", "ipvs", "nftables"}}
	case goType == reflect.TypeFor[metav1.Duration]():
		return of("string")
	case reflect.PointerTo(goType).Implements(reflect.TypeFor[json.Unmarshaler]()): // a quantity, or a duration in either form
		return of("string", "number")
	}
	switch goType.Kind() {
	case reflect.Struct:
		properties := schema{}
		for field := range goType.Fields() {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name == "" && field.Anonymous {
				maps.Copy(properties, schemaOf(field.Type)["properties"].(schema))
			} else {
				properties[cmp.Or(name, field.Name)] = schemaOf(field.Type)
			}
		}
		return schema{"type": of("object")["type"], "additionalProperties": false, "properties": properties}
	case reflect.Map:
		return schema{"type": of("object")["type"], "additionalProperties": schemaOf(goType.Elem())}
	case reflect.Slice:
		return schema{"type": of("array")["type"], "items": schemaOf(goType.Elem())}
	case reflect.Bool:
		return of("boolean")
	case reflect.Int32, reflect.Uint32:
		return of("integer")
	case reflect.Float32:
		return of("number")
	default:
		return of(goType.Kind().String())
	}
}

func TestSchemaHasKubeProxysFields(t *testing.T) {
	var file struct{ Definitions map[string]schema }
	harness.Must(t, json.Unmarshal([]byte(read(t, chart+"/values.schema.json")), &file))
	if diff := gocmp.Diff(schemaOf(reflect.TypeFor[kubeproxy.KubeProxyConfiguration]()), file.Definitions["kubeProxyConfiguration"]); diff != "" {
		t.Errorf("(-Go type +values.schema.json):\n%s", diff)
	}
}

func TestKubeadmsWholeFileIsAValidValue(t *testing.T) {
	config, err := yaml.YAMLToJSON([]byte(read(t, kubeadm)))
	harness.Must(t, err)
	if output, err := render(t, "", "--set-json=agent.config="+string(config)); err != nil {
		t.Error(output)
	}
}
