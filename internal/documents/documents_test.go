package documents

import (
	"bytes"
	"encoding/json"
	"slices"
	"testing"
	"unicode/utf8"
)

func readAll(content []byte) (documents []string, failed bool) {
	for document, err := range Read(content) {
		if failed = failed || err != nil; document != nil {
			documents = append(documents, string(document))
		}
	}
	return documents, failed
}

// FuzzRead checks that every document is JSON, and that Windows line ends change nothing.
func FuzzRead(f *testing.F) {
	for _, seed := range []string{"a: 1\n---\nb: [2]\n", `{"a":1} [2]`, "\ufeffa: 1\na: 2\n", "\xff\xfea\x00:\x00 \x001\x00", "# only\n---\n{a: &x 1, b: *x}"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		documents, failed := readAll(content)
		for _, document := range documents {
			if !json.Valid([]byte(document)) || document == "null" {
				t.Fatalf("got the document %q", document)
			}
		}
		if utf8.Valid(content) && !bytes.Contains(content, []byte("\r")) {
			if others, alsoFailed := readAll(bytes.ReplaceAll(content, []byte("\n"), []byte("\r\n"))); failed != alsoFailed || !slices.Equal(documents, others) {
				t.Fatalf("got %q, and with CRLF %q", documents, others)
			}
		}
	})
}
