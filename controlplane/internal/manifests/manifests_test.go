package manifests

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"golang.org/x/text/encoding/unicode"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/test/lab"
)

func serviceYAML(name string) string {
	return fmt.Sprintf("apiVersion: v1\nkind: Service\nmetadata:\n  name: %s\nspec:\n  clusterIPs: [10.0.0.1]\n  ports:\n  - port: 80\n", name)
}

const (
	serviceJSON = `{"apiVersion":"v1","kind":"Service","metadata":{"name":"web"},"spec":{"clusterIP":"10.0.0.1","ports":[{"port":80}]}}`
	sliceJSON   = `{"apiVersion":"discovery.k8s.io/v1","kind":"EndpointSlice","metadata":{"name":"web-1","labels":{"kubernetes.io/service-name":"web"}},` +
		`"addressType":"IPv4","ports":[{"port":8080}],"endpoints":[{"addresses":["10.1.0.1"]}]}`
)

func TestManifestsAsPeopleHaveThem(t *testing.T) {
	both := serviceYAML("web") + "---\n" + sliceJSON + "\n"
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(both)
	for name, content := range map[string]string{
		"documents":      "# a comment\n---\n" + both + "---\n",
		"CRLF and a BOM": "\ufeff" + strings.ReplaceAll(both, "\n", "\r\n"),
		"UTF-16":         utf16,
		"JSON stream":    serviceJSON + "\n" + sliceJSON,
		"JSON array":     "[" + serviceJSON + "," + sliceJSON + "]",
		"kubectl's List": "apiVersion: v1\nitems:\n- " + serviceJSON + "\n- " + sliceJSON + "\nkind: List\n",
		"typed list":     `{"apiVersion":"v1","kind":"ServiceList","items":[{` + strings.SplitN(serviceJSON, `"Service",`, 2)[1] + "]}" + sliceJSON,
		"other kinds":    both + "---\n{apiVersion: serving.knative.dev/v1, kind: Service, spec: 7}\n---\n{apiVersion: v1, kind: ConfigMap}\n",
	} {
		decoded, err := decode([]byte(content))
		if err != nil || len(decoded.Services) != 1 || len(decoded.Slices) != 1 || len(decoded.Warnings) != 0 {
			t.Errorf("%s: got %+v, %v", name, decoded, err)
			continue
		}
		service, slice := objects.NewService(decoded.Services[0]), objects.NewSlice(decoded.Slices[0])
		if got, want := fmt.Sprint(service.Name, " ", service.Spec.Ports, " ", slice.Service, " ", slice.Ports, slice.Endpoints),
			"default/web [{ tcp 80 0}] default/web [{ tcp 8080}] [{10.1.0.1   true true false [] []}]"; got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
}

func TestBrokenManifestsNameTheirCause(t *testing.T) {
	for cause, content := range map[string]string{
		"no kind":                      "apiVersion: v1\nitems:\n- " + serviceJSON + "\n",
		"invalid JSON":                 serviceJSON + sliceJSON[:60],
		"already set":                  serviceYAML("one") + serviceYAML("two"),
		"document 2":                   serviceYAML("one") + "---\nkind: [",
		"spec.ports is empty":          strings.Split(serviceYAML("web"), "  ports:")[0],
		`"default/Web": metadata.name`: serviceYAML("Web"),
		"from 1 to 65535":              strings.Replace(serviceJSON, "80", "65616", 1),
		`"tcp" is not one of`:          strings.Replace(serviceJSON, `80}`, `80,"protocol":"tcp"}`, 1),
		"repeats the name":             strings.Replace(serviceJSON, `80}`, `80},{"port":81}`, 1),
		"not an IPv4 address":          strings.Replace(sliceJSON, "10.1.0.1", "10.1.0", 1),
		"not Service and v1":           strings.Replace(serviceYAML("web"), "kind: Service", "kind: service", 1),
		`apiVersion "V1"`:              strings.Replace(serviceYAML("web"), "v1", "V1", 1),
		"not the name of a kind":       strings.Replace(serviceYAML("web"), "kind: Service", "kind: Service.", 1),
		"not a Kubernetes object":      "just some words",
	} {
		if decoded, err := decode([]byte(content)); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %+v, %v; want an error about %s", decoded, err, cause)
		}
	}
}

// folder is a Source at work on a temporary folder.
type folder struct {
	*testing.T
	*Source
}

func followFolder(t *testing.T, files map[string]string) folder {
	m, err := New(store.New(), t.TempDir(), labels.Everything(), zap.NewNop())
	if err != nil {
		t.Fatal(err)
	}
	f := folder{t, m}
	for name, content := range files {
		f.write(name, content)
	}
	go m.Run(t.Context())
	return f
}

func (f folder) write(name, content string) {
	path := filepath.Join(f.path, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		f.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		f.Fatal(err)
	}
}

// expect waits for exactly these Services, and for a failure that mentions cause, or none.
func (f folder) expect(cause string, want ...string) {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.Context(), time.Minute)
	defer cancel()
	if err := lab.Poll(ctx, func() error {
		var got []string
		for _, service := range f.store.Services() {
			got = append(got, strings.TrimPrefix(string(service.Name), "default/"))
		}
		failure := f.Failure()
		if slices.Sort(got); !slices.Equal(got, want) || (failure == nil) != (cause == "") || !strings.Contains(fmt.Sprint(failure), cause) {
			return fmt.Errorf("got %v and failure %w, want %v and %q", got, failure, want, cause)
		}
		return nil
	}); err != nil {
		f.Fatal(err)
	}
}

func TestABrokenFileKeepsItsLastGoodState(t *testing.T) {
	f := followFolder(t, map[string]string{"a.yaml": serviceYAML("a"), "sub/b.yml": serviceYAML("b"), ".a.yaml.swp": "{", "notes.txt": "{"})
	f.expect("", "a", "b")
	f.write("a.yaml", "kind: [")
	f.write("c.json", serviceJSON)
	f.expect("a.yaml: document 1", "a", "b", "web")
	f.write("a.yaml", "")
	f.expect("half saved", "a", "b", "web")
	f.write("a.yaml", "# nothing for now\n")
	if err := os.Remove(filepath.Join(f.path, "c.json")); err != nil {
		t.Fatal(err)
	}
	f.expect("", "b")
}

func TestNothingIsServedWhileAFileWasNeverGood(t *testing.T) {
	for _, broken := range []string{"kind: [", ""} {
		f := followFolder(t, map[string]string{"a.yaml": serviceYAML("a"), "b.yaml": broken})
		f.expect("b.yaml")
		if len(f.store.Changed()) != 0 {
			t.Error("a partial view was offered")
		}
		f.write("b.yaml", serviceYAML("b"))
		f.expect("", "a", "b")
	}
}

func TestAFileIsNotReadWhileItsWriterHasItOpen(t *testing.T) {
	f := followFolder(t, map[string]string{"all.yaml": serviceYAML("a") + "---\n" + serviceYAML("b")})
	f.expect("", "a", "b")
	file, err := os.Create(filepath.Join(f.path, "all.yaml"))
	if err != nil {
		t.Fatal(err)
	}
	fmt.Fprint(file, serviceYAML("a"))
	f.expect("still being written", "a", "b")
	fmt.Fprint(file, "---\n", serviceYAML("c"))
	if err := file.Close(); err != nil {
		t.Fatal(err)
	}
	f.expect("", "a", "c")
}
