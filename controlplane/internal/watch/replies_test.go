package watch

import (
	"net/http"
	"path"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	apiwatch "k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	fakecore "k8s.io/client-go/kubernetes/typed/core/v1/fake"
	typeddiscoveryv1 "k8s.io/client-go/kubernetes/typed/discovery/v1"
	fakediscovery "k8s.io/client-go/kubernetes/typed/discovery/v1/fake"
	typednetworkingv1 "k8s.io/client-go/kubernetes/typed/networking/v1"
	fakenetworking "k8s.io/client-go/kubernetes/typed/networking/v1/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
)

func TestAMalformedListIsNeverAnEmptyCluster(t *testing.T) {
	list := func(metadata, rest string) string {
		return "{" + typeOf("endpointslices", "List") + `, "metadata": {` + metadata + "}" + rest + "}"
	}
	const version, none = `"resourceVersion": "900"`, `, "items": []`
	first := list(version+`, "continue": "next"`, none)
	for name, pages := range map[string][]string{
		"Empty":                {""},
		"Braces":               {"{}"},
		"Null":                 {"null"},
		"HTML":                 {"<html>Sign in</html>"},
		"Success":              {`{"kind": "Status", "apiVersion": "v1", "status": "Success"}`},
		"OtherKind":            {`{"kind": "PodList", "apiVersion": "v1", "metadata": {` + version + "}" + none + "}"},
		"NoKind":               {`{"metadata": {` + version + "}" + none + "}"},
		"NoVersion":            {list("", none)},
		"NoItems":              {list(version, "")},
		"NullItems":            {list(version, `, "items": null`)},
		"NullItem":             {list(version, `, "items": [null]`)},
		"Cut":                  {first[:len(first)-2]},
		"NoNextPage":           {list(version+`, "remainingItemCount": 1`, none)},
		"EmptySecondPage":      {first, "{}"},
		"SecondPageOfAnother":  {first, list(`"resourceVersion": "901"`, none)},
		"SecondPageIsTheFirst": {first, first},
		"ProtobufWithNoObject": {"k8s\x00\x0a\x00"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := start(t, oldEtcd)
				r.set(fault{reply: func(request *http.Request) *http.Response {
					if path.Base(request.URL.Path) != "endpointslices" || isWatch(request) {
						return nil
					}
					body := pages[0]
					if request.URL.Query().Has("continue") {
						body = pages[1]
					}
					response := reply(http.StatusOK, body)
					if name == "ProtobufWithNoObject" {
						response.Header.Set("Content-Type", runtime.ContentTypeProtobuf)
					}
					return response
				}})
				if err := r.CatchUp(t.Context(), "node", highest); err == nil || !r.has(1) {
					t.Errorf("a listing gave the error %v, and the slice is kept: %t", err, r.has(1))
				}
				if read, err := r.Read(t.Context(), "a/web"); err == nil && len(pages) == 1 {
					t.Errorf("a read gave %+v", read)
				}
			})
		})
	}
}

func TestAMalformedEventChangesNothing(t *testing.T) {
	event := func(kind, metadata string) string {
		return `{"type": "` + kind + `", "object": {` + typeOf("endpointslices", "") + `, "metadata": {` + metadata + "}}}"
	}
	for name, body := range map[string]string{
		"Empty":             "",
		"Braces":            "{}",
		"HTML":              "<html>Sign in</html>",
		"OtherKind":         `{"type": "MODIFIED", "object": ` + objectAt("services", 900) + "}",
		"NoVersion":         event("MODIFIED", `"namespace": "a", "name": "web"`),
		"NoName":            event("MODIFIED", `"resourceVersion": "9000"`),
		"BookmarkOfNothing": event("BOOKMARK", ""),
		"Cut":               event("DELETED", `"namespace": "a", "name": "web", "resourceVersion": "900"`)[:150],
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := start(t, oldEtcd)
				r.set(fault{reply: func(request *http.Request) *http.Response {
					if path.Base(request.URL.Path) != "endpointslices" || !isWatch(request) {
						return nil
					}
					if request.URL.Query().Get("resourceVersion") == "" {
						t.Error("a watch has lost its place")
					}
					return reply(http.StatusOK, body)
				}})
				r.throughout(3*time.Minute, "the slice is kept", func() bool { return r.has(1) })
				if !r.stale() {
					t.Error("the replica is fresh")
				}
				r.set(fault{})
				version := r.change()
				r.within(15*time.Second, "it has recovered", func() bool { return r.has(version) && !r.stale() })
			})
		})
	}
}

// fakeClient is the part of client-go's fake that a source uses. The whole is slow to compile.
type fakeClient struct {
	kubernetes.Interface
	fake *clienttesting.Fake
}

func (c fakeClient) CoreV1() typedcorev1.CoreV1Interface { return &fakecore.FakeCoreV1{Fake: c.fake} }

func (c fakeClient) DiscoveryV1() typeddiscoveryv1.DiscoveryV1Interface {
	return &fakediscovery.FakeDiscoveryV1{Fake: c.fake}
}

func (c fakeClient) NetworkingV1() typednetworkingv1.NetworkingV1Interface {
	return &fakenetworking.FakeNetworkingV1{Fake: c.fake}
}

func TestClientGosFakeNeedsNoVersions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, objects := fakeClient{fake: &clienttesting.Fake{}}, store.New()
		tracker := clienttesting.NewObjectTracker(scheme.Scheme, scheme.Codecs.UniversalDecoder())
		client.fake.AddReactor("*", "*", clienttesting.ObjectReaction(tracker))
		client.fake.AddWatchReactor("*", func(action clienttesting.Action) (bool, apiwatch.Interface, error) {
			w, err := tracker.Watch(action.GetResource(), action.GetNamespace())
			return true, w, err
		})
		r := replica{Source: New(objects, Options{Client: client, Agents: labels.Everything()}, zap.NewNop()), t: t}
		go r.Run(t.Context())
		time.Sleep(time.Second)
		if _, err := client.DiscoveryV1().EndpointSlices("a").Create(t.Context(), &discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{Name: "web", Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
			AddressType: discoveryv1.AddressTypeIPv4, Ports: []discoveryv1.EndpointPort{{Name: new(""), Port: new(int32(80))}},
		}, metav1.CreateOptions{}); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Second)
		r.throughout(time.Minute, "it is fresh, and has the slice", func() bool { return r.has(80) && !r.stale() })
	})
}
