// Package documents reads YAML and JSON files as people save them, within limits
// on size, nesting and aliases. It knows nothing of what is in them.
package documents

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"
)

// RepeatedKeyError comes with a document that could be read, but only by
// letting the last of two equal keys win. Files joined without "---" look so.
type RepeatedKeyError struct{ error }

// Read yields each document of a file as JSON: YAML documents between "---",
// and JSON values that follow one another. The file may be UTF-8 or, with a
// byte-order mark, UTF-16, and have any line ends. Empty documents are left out.
func Read(content []byte) iter.Seq2[json.RawMessage, error] {
	return func(yield func(json.RawMessage, error) bool) {
		content, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
		if err == nil && bytes.IndexByte(content, 0) >= 0 {
			err = errors.New("it has NUL bytes: it is damaged, or UTF-16 without a byte-order mark")
		}
		if err != nil {
			yield(nil, err)
			return
		}
		content = bytes.ReplaceAll(bytes.ReplaceAll(content, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n"))
		// Each of several files that were joined may have brought its own mark.
		content = bytes.ReplaceAll(content, []byte("\n\ufeff"), []byte("\n"))
		reader := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(content)))
		aliases := aliasBudget(maxAliased.bytes())
		for number := 1; ; number++ {
			document, err := reader.Read()
			if errors.Is(err, io.EOF) {
				return
			}
			var values []json.RawMessage
			if err == nil {
				values, err = convert(document, &aliases)
			}
			if slices.ContainsFunc(values, tooDeep) {
				values, err = nil, errTooDeep
			}
			if err != nil {
				err = fmt.Errorf("document %d: %w", number, err)
			}
			if len(values) == 0 && err != nil {
				yield(nil, err)
				return
			}
			for _, value := range values {
				if string(value) != "null" && !yield(value, err) {
					return
				}
			}
		}
	}
}

func convert(document []byte, aliases *aliasBudget) ([]json.RawMessage, error) {
	values, jsonErr := splitJSON(document)
	if jsonErr == nil {
		return values, nil
	}
	// YAML would read the first of several JSON values, and pass over the damage after it.
	if len(values) == 0 {
		if err := aliases.spend(document); err != nil {
			return nil, ownLimit(err)
		}
		value, strictErr := yaml.YAMLToJSONStrict(document)
		if strictErr == nil {
			return []json.RawMessage{value}, nil
		}
		if value, err := yaml.YAMLToJSON(document); err == nil {
			return []json.RawMessage{value}, RepeatedKeyError{strictErr}
		} else if !utilyaml.IsJSONBuffer(document) {
			return nil, ownLimit(err)
		}
	}
	return nil, ownLimit(fmt.Errorf("invalid JSON: %w", jsonErr))
}

// splitJSON returns the JSON values that follow one another, up to any error.
func splitJSON(document []byte) (values []json.RawMessage, _ error) {
	if text := bytes.TrimSpace(document); len(text) == 0 || (text[0] != '{' && text[0] != '[') {
		return nil, errors.New("it is no object or array")
	}
	for decoder := json.NewDecoder(bytes.NewReader(document)); ; {
		var value json.RawMessage
		if err := decoder.Decode(&value); errors.Is(err, io.EOF) {
			return values, nil
		} else if err != nil {
			return values, err
		}
		values = append(values, value)
	}
}
