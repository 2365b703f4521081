package documents

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"

	yamlnodes "go.yaml.in/yaml/v3"
)

// MiB is a size in mebibytes.
type MiB int64

func (m MiB) String() string { return fmt.Sprintf("%d MiB", int64(m)) }
func (m MiB) bytes() int64   { return int64(m) << 20 }

const (
	// maxDepth leaves room for the schemas in CRDs, which nest a few dozen deep.
	maxDepth = 200
	// maxAliased bounds what aliases add to a whole file.
	maxAliased MiB = 16
	// valueSize is added for each aliased value, since an empty one takes memory too.
	valueSize = 16
)

var (
	errTooDeep    = fmt.Errorf("it nests deeper than the limit of %d levels", maxDepth)
	errTooAliased = fmt.Errorf("aliases add more than the limit of %s to the file", maxAliased)
)

// tooDeep takes valid JSON.
func tooDeep(value json.RawMessage) bool {
	for i, depth, quoted := 0, 0, false; i < len(value); i++ {
		switch c := value[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case quoted:
		case c == '}' || c == ']':
			depth--
		case c == '{' || c == '[':
			if depth++; depth > maxDepth {
				return true
			}
		}
	}
	return false
}

// ownLimit puts our limit in place of a parser's, which is far higher. The parsers' errors have no type.
func ownLimit(err error) error {
	if strings.Contains(err.Error(), "exceeded max depth") {
		return errTooDeep
	}
	return err
}

// aliasBudget is how many bytes aliases may still add to a file.
type aliasBudget int64

// spend measures a YAML document's aliases without expanding them. The parser's
// own guard counts values and not bytes, so it lets a long string repeat without end.
func (b *aliasBudget) spend(document []byte) error {
	if bytes.IndexByte(document, '&') < 0 || bytes.IndexByte(document, '*') < 0 {
		return nil
	}
	var root yamlnodes.Node
	if err := yamlnodes.Unmarshal(document, &root); err != nil {
		return err
	}
	if b.measure(&root, map[*yamlnodes.Node]int64{}); *b < 0 {
		return errTooAliased
	}
	return nil
}

// measure returns a node's expanded size. An anchor comes before its aliases, so its size is known by then.
func (b *aliasBudget) measure(node *yamlnodes.Node, anchors map[*yamlnodes.Node]int64) int64 {
	if node.Kind == yamlnodes.AliasNode {
		*b -= aliasBudget(anchors[node.Alias])
		return anchors[node.Alias]
	}
	size := int64(valueSize + len(node.Value))
	for _, child := range node.Content {
		if size += b.measure(child, anchors); *b < 0 {
			break
		}
	}
	if node.Anchor != "" {
		anchors[node] = size
	}
	return size
}
