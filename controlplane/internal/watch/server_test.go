package watch

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/pause"
)

// cacheKind is how far an API server's cache follows etcd.
type cacheKind string

const (
	oldEtcd     cacheKind = "OldEtcd"     // only as far as the resource's last change
	currentEtcd cacheKind = "CurrentEtcd" // all the way
	noCache     cacheKind = "NoCache"     // and so no bookmarks
)

var cacheKinds = []cacheKind{oldEtcd, currentEtcd, noCache}

// server imitates an API server in virtual time. Each resource has one object, and only the slice changes.
type server struct {
	cache cacheKind

	mu       sync.Mutex
	version  int   // etcd's, which rises with every read too
	changes  []int // the slice's versions
	listings int   // of slices
	fault    fault
}

// fault is how a server misbehaves. Its functions run under the server's lock.
type fault struct {
	// mute makes a watch lose its events.
	mute func(*http.Request) bool
	// reply, unless it returns nil, answers in the server's place.
	reply func(*http.Request) *http.Response
	// delay makes a request wait.
	delay func(*http.Request) time.Duration
}

func isWatch(r *http.Request) bool { return r.URL.Query().Has("watch") }

func isProbe(r *http.Request) bool {
	return r.URL.Query().Has("fieldSelector") && !r.URL.Query().Has("resourceVersion")
}

func isSliceListing(r *http.Request) bool {
	return path.Base(r.URL.Path) == "endpointslices" && r.URL.Query().Get("limit") == "2000"
}

func isLastingWatch(r *http.Request) bool {
	seconds, _ := strconv.Atoi(r.URL.Query().Get("timeoutSeconds"))
	return isWatch(r) && seconds > 60
}

func reply(code int, body string) *http.Response {
	return &http.Response{StatusCode: code, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(strings.NewReader(body))}
}

func typeOf(resource, suffix string) string {
	kind := strings.TrimSuffix(listKinds[resource], "List") + suffix
	group := map[string]string{"endpointslices": "discovery.k8s.io/", "servicecidrs": "networking.k8s.io/"}[resource]
	return fmt.Sprintf(`"kind": %q, "apiVersion": "%sv1"`, kind, group)
}

// objectAt makes a slice whose one port is its version. The other kinds ignore those fields.
func objectAt(resource string, version int) string {
	return fmt.Sprintf(`{%s, "metadata": {"namespace": "a", "name": "web", "resourceVersion": "%d", "labels": {"kubernetes.io/service-name": "web"}},
		"addressType": "IPv4", "ports": [{"name": "", "port": %[2]d}]}`, typeOf(resource, ""), version)
}

func (s *server) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *server) set(f fault) { s.locked(func() { s.fault = f }) }

func (s *server) listed() (n int) {
	s.locked(func() { n = s.listings })
	return n
}

func (s *server) change() (version int) {
	s.locked(func() {
		s.version++
		s.changes, version = append(s.changes, s.version), s.version
	})
	return version
}

func (s *server) history(resource string) []int {
	if resource == "endpointslices" {
		return s.changes
	}
	return []int{1}
}

func (s *server) lastChange(resource string) int {
	history := s.history(resource)
	return history[len(history)-1]
}

func (s *server) cacheVersion(resource string) int {
	if s.cache == oldEtcd {
		return s.lastChange(resource)
	}
	return s.version
}

func (s *server) RoundTrip(r *http.Request) (*http.Response, error) {
	response, delay := s.answer(r)
	if delay > 0 && !pause.For(r.Context(), delay) {
		return nil, r.Context().Err()
	}
	return response, nil
}

func (s *server) answer(r *http.Request) (_ *http.Response, delay time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.version++
	if isSliceListing(r) {
		s.listings++
	}
	if s.fault.delay != nil {
		delay = s.fault.delay(r)
	}
	if s.fault.reply != nil {
		if response := s.fault.reply(r); response != nil {
			return response, delay
		}
	}
	resource, version := path.Base(r.URL.Path), s.version
	if isWatch(r) {
		response := reply(http.StatusOK, "")
		reader, writer := io.Pipe()
		response.Body = reader
		go s.watch(r, writer, s.fault.mute != nil && s.fault.mute(r))
		return response, delay
	}
	if r.URL.Query().Get("resourceVersion") == "0" {
		version = s.cacheVersion(resource)
	}
	return reply(http.StatusOK, fmt.Sprintf(`{%s, "metadata": {"resourceVersion": "%d"}, "items": [%s]}`,
		typeOf(resource, "List"), version, objectAt(resource, s.lastChange(resource)))), delay
}

// watch follows the real server's rules for bookmarks: one each minute and one two
// seconds before the end, but only if the cache has passed the watch's first version.
func (s *server) watch(r *http.Request, w *io.PipeWriter, muted bool) {
	defer w.Close()
	resource := path.Base(r.URL.Path)
	from, _ := strconv.Atoi(r.URL.Query().Get("resourceVersion"))
	life, err := strconv.Atoi(r.URL.Query().Get("timeoutSeconds"))
	for second, sent := 0, from; err != nil || second < life; second++ {
		var events strings.Builder
		s.locked(func() {
			muted = muted || (s.fault.mute != nil && s.fault.mute(r))
			for _, version := range s.history(resource) {
				if version > sent {
					fmt.Fprintf(&events, `{"type": "MODIFIED", "object": %s}`, objectAt(resource, version))
					sent = version
				}
			}
			if version := s.cacheVersion(resource); s.cache != noCache && version > from && (second == life-2 || second%60 == 59) {
				fmt.Fprintf(&events, `{"type": "BOOKMARK", "object": {%s, "metadata": {"resourceVersion": "%d"}}}`, typeOf(resource, ""), version)
			}
		})
		if !muted && events.Len() > 0 {
			_, _ = io.WriteString(w, events.String())
		}
		if !pause.For(r.Context(), time.Second) {
			return
		}
	}
}

// replica is a running Source, whose store has a reader.
type replica struct {
	*Source
	*server
	t *testing.T
}

// start returns once the source has listed. It must run in a synctest bubble.
func start(t *testing.T, cache cacheKind, adjust ...func(*Options)) replica {
	api := &server{cache: cache, version: 1, changes: []int{1}}
	client, err := kubernetes.NewForConfig(&rest.Config{Host: "http://api.invalid", Transport: api, WrapTransport: CheckJSONLists, QPS: -1})
	if err != nil {
		t.Fatal(err)
	}
	options, objects := Options{Client: client, Agents: labels.Everything()}, store.New()
	for _, f := range adjust {
		f(&options)
	}
	r := replica{New(objects, options, zap.NewNop()), api, t}
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { r.Run(t.Context()) })
	running.Go(func() { read(t.Context(), objects) })
	time.Sleep(3 * time.Second)
	return r
}

func read(ctx context.Context, objects *store.Store) {
	for {
		select {
		case <-objects.Changed():
			objects.Take()
			objects.Done()
		case <-ctx.Done():
			return
		}
	}
}

func (r replica) stale() bool { return r.ContactAge() > store.StaleAfter }

// has reports whether the store holds the slice at that version.
func (r replica) has(version int) bool {
	_, slices := r.store.ServiceAndSlices("a/web")
	return len(slices) == 1 && int(slices[0].Ports[0].Port) == version
}

func (r replica) within(limit time.Duration, what string, holds func() bool) {
	r.t.Helper()
	for end := time.Now().Add(limit); !holds(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(end) {
			r.t.Fatalf("not within %s: %s", limit, what)
		}
	}
}

func (r replica) throughout(span time.Duration, what string, holds func() bool) {
	r.t.Helper()
	for began := time.Now(); time.Since(began) < span; time.Sleep(250 * time.Millisecond) {
		if !holds() {
			r.t.Fatalf("no longer after %s: %s", time.Since(began), what)
		}
	}
}

// expectSound wants a replica that stays fresh without a listing, and then follows a change at once.
func (r replica) expectSound(span time.Duration) {
	r.t.Helper()
	listings := r.listed()
	r.throughout(span, "it is fresh and does not list", func() bool { return !r.stale() && r.listed() == listings })
	version := r.change()
	r.within(2*time.Second, "it follows a change", func() bool { return r.has(version) })
}
