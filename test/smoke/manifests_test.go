//go:build integration

package smoke

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const brokenYAML = "apiVersion: v1\nkind: Service\nspec: {ports: [\n"

// folder is a replica that follows files which the test writes as a person would, in place.
type folder struct {
	*proxy.ControlPlane
	s   *stage
	dir string
}

func (s *stage) newFolder() *folder { return &folder{s: s, dir: s.t.TempDir()} }

func (f *folder) serve() {
	f.s.t.Helper()
	var err error
	f.ControlPlane, err = proxy.StartControlPlane(f.s.AddHost("replica"), "--manifests="+f.dir)
	f.s.must(err)
}

func (f *folder) write(name, text string) {
	f.s.t.Helper()
	f.s.must(os.WriteFile(filepath.Join(f.dir, name), []byte(text), 0o644))
}

func (f *folder) save(name string, all ...objects.Object) {
	f.s.t.Helper()
	var documents []string
	for _, o := range all {
		document, err := yaml.Marshal(o)
		f.s.must(err)
		documents = append(documents, string(document))
	}
	f.write(name, strings.Join(documents, "---\n"))
}

func (f *folder) awaitComplaint(name, cause string) {
	f.s.t.Helper()
	harness.Eventually(f.s.t, func() error {
		for line := range strings.Lines(f.Log()) {
			if strings.Contains(line, "ERROR") && strings.Contains(line, filepath.Join(f.dir, name)) && strings.Contains(line, cause) {
				return nil
			}
		}
		return fmt.Errorf("no error in the log names %s and %q", name, cause)
	})
}

func TestManifestsAreFollowedAndABrokenOneChangesNothing(t *testing.T) {
	s := newStage(t, harness.Manifests)
	web, other, f := objects.NewService("web"), objects.NewService("other"), s.newFolder()
	f.save("web.yaml", web.BackedBy(s.a)...)
	f.serve()
	s.follow(f.ControlPlane)
	s.expect(web, harness.Reaches(s.a))
	f.save("web.yaml", web.BackedBy(s.b)...)
	s.expect(web, harness.Reaches(s.b))

	// A later change to another file shows that the broken one has had its effect.
	for _, damage := range []struct {
		text, cause string
		witness     *lab.Pod
	}{{brokenYAML, "line 3", s.a}, {"", "it is empty", s.b}} {
		f.write("web.yaml", damage.text)
		f.awaitComplaint("web.yaml", damage.cause)
		f.save("other.yaml", other.BackedBy(damage.witness)...)
		s.expect(other, harness.Reaches(damage.witness))
		s.expectNow(web, harness.Reaches(s.b))
		s.must(s.answers(f.URL+"/readyz", http.StatusOK))
	}

	f.save("web.yaml", web.BackedBy(s.a, s.b)...)
	s.expect(web, harness.Reaches(s.a, s.b))
	s.must(os.Remove(filepath.Join(f.dir, "web.yaml")))
	s.expect(web, harness.Dropped)
	s.expectNow(other, harness.Reaches(s.b))
}

func TestAReplicaThatStartsOnABrokenManifestServesNothing(t *testing.T) {
	s := newStage(t, harness.Manifests)
	web, f := objects.NewService("web"), s.newFolder()
	s.Apply(web.BackedBy(s.a)...)
	s.must(s.start().Stop())

	f.save("node.yaml", objects.Node(s.nodeA, ""))
	f.write("web.yaml", brokenYAML)
	f.serve()
	f.awaitComplaint("web.yaml", "line 3")
	s.follow(f.ControlPlane)
	s.wantNothingServed(f.ControlPlane)
	if response, err := s.nodeA.Request(t.Context(), http.MethodGet, f.URL+"/readyz"); err != nil || !strings.Contains(response.Body, "web.yaml") {
		t.Errorf("/readyz does not name the file: %q, %v", response.Body, err)
	}
	s.expectNow(web, harness.Reaches(s.a))

	f.save("web.yaml", web.BackedBy(s.b)...)
	s.expect(web, harness.Reaches(s.b))
}
