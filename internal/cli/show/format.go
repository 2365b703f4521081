package show

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// Format is a way to print an answer. It can be a flag's value.
type Format string

// The formats. JSON and YAML have the fields of the gRPC messages.
const (
	Table Format = "table"
	JSON  Format = "json"
	YAML  Format = "yaml"
)

// Formats names them all.
var Formats = []string{string(Table), string(JSON), string(YAML)}

func (f *Format) String() string { return string(*f) }

// Type implements pflag.Value.
func (f *Format) Type() string { return "format" }

// Set implements pflag.Value.
func (f *Format) Set(name string) error {
	if !slices.Contains(Formats, name) {
		return errors.New("it must be one of " + strings.Join(Formats, ", "))
	}
	*f = Format(name)
	return nil
}

func (f Format) encode(out io.Writer, message proto.Message) error {
	compact, err := protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(message)
	if err != nil {
		return err
	}
	compact = []byte(escapeQuoted(string(compact)))
	var document bytes.Buffer
	if f == YAML {
		err = toYAML(&document, compact)
	} else {
		// This also evens out the white space, which protojson varies on purpose.
		err = json.Indent(&document, append(compact, '\n'), "", "  ")
	}
	if err != nil {
		return err
	}
	_, err = io.WriteString(out, escapeQuoted(document.String()))
	return err
}

// toYAML keeps the order of fields.
func toYAML(out io.Writer, fromJSON []byte) error {
	var root yaml.Node
	if err := yaml.Unmarshal(fromJSON, &root); err != nil {
		return err
	}
	unquote(&root)
	encoder := yaml.NewEncoder(out)
	encoder.SetIndent(2)
	return errors.Join(encoder.Encode(&root), encoder.Close())
}

// oldBooleans are words that YAML 1.1, and so Kubernetes, takes for true and false.
var oldBooleans = []string{"y", "n", "yes", "no", "on", "off"}

func unquote(node *yaml.Node) {
	if !strings.ContainsFunc(node.Value, isControl) && !slices.Contains(oldBooleans, strings.ToLower(node.Value)) {
		node.Style = 0
	}
	for _, child := range node.Content {
		unquote(child)
	}
}
