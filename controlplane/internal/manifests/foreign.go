package manifests

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/internal/documents"
)

// This file tells other tools' files from manifests that are damaged or cut short.
// In doubt a file is a manifest, since passing one over would remove its Services' rules.

// foreignError says why a file is no manifest.
type foreignError struct{ error }

var (
	errKustomization = foreignError{errors.New("it is a kustomization, which is not applied; for that, use the output of kustomize build")}
	errHelm          = foreignError{errors.New("it is part of a Helm chart, which is not rendered; for that, use the output of helm template")}
	errNoObject      = foreignError{errors.New("it has no Kubernetes object")}
)

// objectKeys are the top-level keys of lists and of the kinds that are read, in lower case.
var objectKeys = []string{"apiversion", "kind", "metadata", "spec", "status", "items", "addresstype", "endpoints", "ports"}

// decodeFile is decode, but fails with a foreignError for another tool's file.
func decodeFile(path string, content []byte) (*apiObjects, error) {
	name := filepath.Base(path)
	empty := len(bytes.TrimSpace(content)) == 0
	decoded, err := decode(content)
	switch {
	case err == nil && len(decoded.Services)+len(decoded.Slices)+len(decoded.Nodes)+len(decoded.ServiceCIDRs) > 0:
		// What a file holds outweighs its name and place.
	case name == "kustomization.yaml" || name == "kustomization.yml":
		return nil, errKustomization
	case name == "Chart.yaml", name == "values.yaml" && empty, bytes.Contains(content, []byte("{{")) && inChartTemplates(path):
		return nil, errHelm
	case empty:
		return nil, errEmptied
	case errors.Is(err, errNoKind) && holdsNoObject(content, strings.Contains(name, "values")):
		return nil, errNoObject
	}
	return decoded, err
}

func inChartTemplates(path string) bool {
	for folder := filepath.Dir(path); folder != filepath.Dir(folder); folder = filepath.Dir(folder) {
		if filepath.Base(folder) == "templates" {
			if _, err := os.Stat(filepath.Join(filepath.Dir(folder), "Chart.yaml")); err == nil {
				return true
			}
		}
	}
	return false
}

// holdsNoObject reports whether a file has top-level keys, and none is an object's.
// A chart's values may have some, such as kind or ports, but not apiVersion.
func holdsNoObject(content []byte, values bool) bool {
	var others bool
	for document, err := range documents.Read(content) {
		// A JSON patch is an array of mappings.
		if !bytes.HasPrefix(document, []byte("[")) {
			document = slices.Concat([]byte("["), document, []byte("]"))
		}
		var mappings []map[string]json.RawMessage
		if err != nil || json.Unmarshal(document, &mappings) != nil {
			return false
		}
		for _, mapping := range mappings {
			for key := range mapping {
				if !slices.Contains(objectKeys, strings.ToLower(key)) {
					others = true
				} else if !values || strings.EqualFold(key, "apiVersion") {
					return false
				}
			}
		}
	}
	return others
}
