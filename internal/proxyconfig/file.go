package proxyconfig

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
	strictjson "sigs.k8s.io/json"

	"github.com/switchyard-proxy/switchyard/internal/documents"
)

var fileType = metav1.TypeMeta{APIVersion: kubeproxy.SchemeGroupVersion.String(), Kind: "KubeProxyConfiguration"}

// Decode reads a KubeProxyConfiguration. Like kube-proxy, it only warns of
// fields that are unknown or repeated.
func Decode(content []byte) (_ *kubeproxy.KubeProxyConfiguration, warnings []string, _ error) {
	var found []*kubeproxy.KubeProxyConfiguration
	// A kubeadm file has other kinds in it as well.
	for document, err := range documents.Read(content) {
		if repeated, ok := errors.AsType[documents.RepeatedKeyError](err); ok {
			warnings = append(warnings, "--config: "+repeated.Error())
		} else if err != nil {
			return nil, nil, err
		}
		var kind metav1.TypeMeta
		if err := strictjson.UnmarshalCaseSensitivePreserveInts(document, &kind); err != nil || kind != fileType {
			continue
		}
		c := &kubeproxy.KubeProxyConfiguration{}
		tolerated, err := strictjson.UnmarshalStrict(document, c)
		if err != nil {
			return nil, nil, cmp.Or(locateError(nil, document), err)
		}
		for _, field := range tolerated {
			warnings = append(warnings, "--config: "+field.Error())
		}
		found = append(found, c)
	}
	if len(found) != 1 {
		return nil, nil, fmt.Errorf("it must hold one %s of apiVersion %s, and holds %d", fileType.Kind, fileType.APIVersion, len(found))
	}
	SetDefaults(found[0])
	return found[0], warnings, nil
}

// locateError returns the error of decoding a value at a path in the file, if there is
// one, with the innermost field at fault. Errors of durations do not name theirs.
func locateError(path []string, value json.RawMessage) error {
	alone := value
	for _, key := range slices.Backward(path) {
		alone, _ = json.Marshal(map[string]json.RawMessage{key: alone})
	}
	err := strictjson.UnmarshalCaseSensitivePreserveInts(alone, &kubeproxy.KubeProxyConfiguration{})
	if err == nil {
		return nil
	}
	// No field lies deeper than this, and each level copies all those below it.
	const maxPath = 4
	var fields map[string]json.RawMessage
	if len(path) < maxPath {
		_ = json.Unmarshal(value, &fields) // any other value has none
	}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		if inner := locateError(append(path, key), fields[key]); inner != nil {
			return inner
		}
	}
	return fmt.Errorf("%s: %w", strings.Join(path, "."), err)
}
