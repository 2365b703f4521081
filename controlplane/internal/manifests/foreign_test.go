package manifests

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
)

// followPath is followFolder for files that exist already. It also returns the warnings so far.
func followPath(t *testing.T, path string) (_ folder, warnings func() string) {
	core, logs := observer.New(zap.WarnLevel)
	m, err := New(store.New(), path, labels.Everything(), zap.New(core))
	if err != nil {
		t.Fatal(err)
	}
	go m.Run(t.Context())
	return folder{t, m}, func() (text string) {
		for _, entry := range logs.FilterLevelExact(zap.WarnLevel).All() {
			text += entry.Message
			for _, field := range entry.Context {
				text += " " + field.String
			}
			text += "\n"
		}
		return text
	}
}

// newFolder writes files into a temporary folder, which nothing follows yet.
func newFolder(t *testing.T, files map[string]string) string {
	f := folder{t, &Source{path: t.TempDir()}}
	for name, content := range files {
		f.write(name, content)
	}
	return f.path
}

func expectOnce(t *testing.T, warnings string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if strings.Count(warnings, want) != 1 {
			t.Errorf("want %q once in:\n%s", want, warnings)
		}
	}
}

func TestAKustomizationIsPassedOver(t *testing.T) {
	f, warnings := followPath(t, "testdata/kustomize-folder")
	f.expect("", "shop")
	expectOnce(t, warnings(), "kustomization.yaml it is a kustomization")
}

func TestOtherToolsFilesArePassedOver(t *testing.T) {
	files := map[string]string{
		"overlay/kustomization.yml":   "apiVersion: kustomize.config.k8s.io/v1beta1\nresources: [../base]\n",
		"overlay/patch.yaml":          "- {op: replace, path: /spec/type, value: NodePort}\n",
		"chart/Chart.yaml":            "apiVersion: v2\nname: shop\nversion: 1.0.0\n",
		"chart/values.yaml":           "",
		"chart/values-prod.yaml":      "kind: DaemonSet\nports: {web: 80}\nreplicas: 2\n",
		"chart/values.schema.json":    `{"$schema": "https://json-schema.org/draft-07/schema#", "type": "object"}`,
		"chart/templates/a/shop.yaml": "{{- if .Values.enabled }}\n" + serviceYAML("{{ .Release.Name }}") + "{{- end }}\n",
		"compose.yaml":                "services:\n  web: {image: nginx, ports: ['80:80']}\n",
	}
	path := newFolder(t, files)
	folder{t, &Source{path: path}}.write("chart/templates/plain.yaml", serviceYAML("plain"))
	f, warnings := followPath(t, path)
	f.expect("", "plain")
	for name := range files {
		expectOnce(t, warnings(), name+" it ")
	}
}

func TestAManifestThatIsCutShortIsNeverPassedOver(t *testing.T) {
	for _, whole := range []string{
		serviceYAML("web"), serviceJSON, "[" + sliceJSON + "]",
		"kind: Service\nmetadata:\n  name: web\napiVersion: v1\n",
		"metadata:\n  name: web\nspec: {}\nkind: Service\n",
		"addressType: IPv4\napiVersion: discovery.k8s.io/v1\nendpoints: []\nkind: EndpointSlice\n",
		"apiVersion: v1\nitems:\n- " + serviceJSON + "\nkind: List\n",
		"apiVersion: v1\ndata: {a: b}\nkind: ConfigMap\n",
		"Kind: Service\nAPIVersion: v1\n",
		"[]\n---\n" + serviceYAML("web") + "---\nresources: []\n",
	} {
		for size := range len(whole) + 1 {
			for _, name := range []string{"web.yaml", "values-api.yaml"} {
				m := manifest{}
				if _, m.err = decodeFile(name, []byte(whole[:size])); m.err != nil && m.failure() == nil {
					t.Errorf("%s is passed over with %q", name, whole[:size])
				}
			}
		}
	}
}

func TestAFileThatHadObjectsOrWasNamedIsNeverPassedOver(t *testing.T) {
	f := followFolder(t, map[string]string{"a.yaml": serviceYAML("a")})
	f.expect("", "a")
	f.write("a.yaml", "replicas: 2\n")
	f.expect("no Kubernetes object", "a")
	if err := unix.Mkfifo(filepath.Join(f.path, ".pipe"), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := os.Rename(filepath.Join(f.path, ".pipe"), filepath.Join(f.path, "a.yaml")); err != nil {
		t.Fatal(err)
	}
	f.expect("not a regular file", "a")

	named, _ := followPath(t, "testdata/kustomize-folder/kustomization.yaml")
	named.expect("kustomize build")
}

func TestOnlyRegularFilesAreRead(t *testing.T) {
	// The first two links are laid out as in a ConfigMap's volume.
	path := newFolder(t, map[string]string{"..2026/a.yaml": serviceYAML("a")})
	for link, target := range map[string]string{"..data": "..2026", "a.yaml": "..data/a.yaml", "device.yaml": os.DevNull, "loop": "."} {
		if err := os.Symlink(target, filepath.Join(path, link)); err != nil {
			t.Fatal(err)
		}
	}
	pipe := filepath.Join(path, "pipe.yaml")
	if err := unix.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	f, warnings := followPath(t, path)
	f.expect("", "a")
	f.write("b.yaml", serviceYAML("b"))
	f.expect("", "a", "b")
	expectOnce(t, warnings(), "pipe.yaml it is not a regular file", "device.yaml it is not", "loop it is not")

	if _, err := New(store.New(), os.DevNull, labels.Everything(), zap.NewNop()); err == nil || !strings.Contains(err.Error(), "not a regular file") {
		t.Errorf("a device in place of the folder gives %v", err)
	}
}

func TestAPipeThatIsNamedIsRead(t *testing.T) {
	pipe := filepath.Join(t.TempDir(), "pipe")
	if err := unix.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	f, _ := followPath(t, pipe)
	if err := os.WriteFile(pipe, []byte(serviceYAML("a")), 0); err != nil {
		t.Fatal(err)
	}
	f.expect("", "a")
}

func TestAManifestIsReadWhateverItsName(t *testing.T) {
	f, _ := followPath(t, newFolder(t, map[string]string{
		"kustomization.yaml":     serviceYAML("a"),
		"chart/Chart.yaml":       "apiVersion: v2\nname: chart\n",
		"chart/templates/b.yaml": "# Not a {{ template }}.\n" + serviceYAML("b"),
	}))
	f.expect("", "a", "b")
}

func TestAFolderOfOtherToolsFilesIsNotAnEmptyCluster(t *testing.T) {
	f, _ := followPath(t, newFolder(t, map[string]string{"Chart.yaml": "apiVersion: v2\nname: chart\n"}))
	f.expect("has no manifest")
	f.write("a.yaml", serviceYAML("a"))
	f.expect("", "a")
}

func TestWhatOnlyAClusterWouldUseIsNamed(t *testing.T) {
	f, warnings := followPath(t, "testdata/service-with-endpoints.yaml")
	f.expect("", "ledger-db")
	expectOnce(t, warnings(), `Endpoints "ledger-db"`)

	const selector = "  selector: {app: any}\n"
	f, warnings = followPath(t, newFolder(t, map[string]string{
		"list.yaml":     "{apiVersion: v1, kind: List, items: [{apiVersion: v1, kind: Endpoints, metadata: {name: a, namespace: db}}]}",
		"typed.yaml":    "{apiVersion: v1, kind: EndpointsList, items: [{metadata: {name: b}}]}",
		"beta.yaml":     "{apiVersion: networking.k8s.io/v1beta1, kind: ServiceCIDR, metadata: {name: c}}",
		"services.yaml": serviceYAML("lonely") + selector + "---\n" + serviceYAML("web") + selector,
		"slice.json":    sliceJSON,
	}))
	f.expect("", "lonely", "web")
	f.write("more.yaml", serviceYAML("more"))
	f.expect("", "lonely", "more", "web")
	expectOnce(t, warnings(), `Endpoints "db/a"`, `Endpoints "b"`, `ServiceCIDR "c"`, "selector is ignored", "default/lonely")
}

func TestAManifestBeyondALimitKeepsItsLastGoodState(t *testing.T) {
	f := followFolder(t, map[string]string{"a.yaml": serviceYAML("a")})
	f.expect("", "a")
	if err := os.Truncate(filepath.Join(f.path, "a.yaml"), 2<<30); err != nil {
		t.Fatal(err)
	}
	f.expect("limit of 1024 MiB", "a")
	for depth, limit := range map[int]string{11: "limit of 10 levels", 9000: "limit of 200 levels"} {
		f.write("a.yaml", strings.Repeat("[", depth)+strings.Repeat("]", depth))
		f.expect(limit, "a")
	}
}
