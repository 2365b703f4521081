package objects

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// Object is a Service, an EndpointSlice or a Node, with its kind set.
type Object interface {
	metav1.Object
	runtime.Object
}

// Key returns the kind, namespace and name, which identify an object.
func Key(o Object) string {
	return o.GetObjectKind().GroupVersionKind().Kind + " " + o.GetNamespace() + "/" + o.GetName()
}

// Store is where proxies read objects from: an API server or a folder of
// manifests. It is safe for concurrent use, and neither keeps nor changes its
// arguments. The objects of one call may take effect in any order.
type Store interface {
	// Apply creates the objects or replaces them, status included.
	Apply(ctx context.Context, objects ...Object) error
	// Delete removes the objects. One that does not exist is no error.
	Delete(ctx context.Context, objects ...Object) error
	// SourceFlag returns the flag that makes a replica read the store.
	SourceFlag() string
}

// Manifests is a Store that keeps its objects in one file of a folder, and
// replaces that file atomically at each call.
type Manifests struct {
	Dir string

	mu      sync.Mutex
	entries map[string]manifest
}

type manifest struct {
	created metav1.Time
	encoded json.RawMessage
}

// NewManifests makes the folder, with no objects in it.
func NewManifests(dir string) (*Manifests, error) {
	m := &Manifests{Dir: filepath.Clean(dir), entries: map[string]manifest{}}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	return m, m.write()
}

// Apply implements [Store]. Like an API server, it stamps new objects with the time.
func (m *Manifests) Apply(_ context.Context, objects ...Object) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, o := range objects {
		entry, exists := m.entries[Key(o)]
		if !exists {
			entry.created = metav1.Now()
		}
		stamped := o.DeepCopyObject().(Object)
		stamped.SetCreationTimestamp(entry.created)
		var err error
		if entry.encoded, err = json.Marshal(stamped); err != nil {
			return fmt.Errorf("encoding %s: %w", Key(o), err)
		}
		m.entries[Key(o)] = entry
	}
	return m.write()
}

// Delete implements [Store].
func (m *Manifests) Delete(_ context.Context, objects ...Object) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, o := range objects {
		delete(m.entries, Key(o))
	}
	return m.write()
}

// SourceFlag implements [Store].
func (m *Manifests) SourceFlag() string { return "--manifests=" + m.Dir }

func (m *Manifests) write() error {
	list := metav1.List{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "List"}, Items: []runtime.RawExtension{}}
	for _, key := range slices.Sorted(maps.Keys(m.entries)) {
		list.Items = append(list.Items, runtime.RawExtension{Raw: m.entries[key].encoded})
	}
	encoded, err := json.Marshal(list)
	if err != nil {
		return err
	}
	draft := m.Dir + ".draft" // beside the folder, where no reader looks
	if err := os.WriteFile(draft, encoded, 0o644); err != nil {
		return err
	}
	return os.Rename(draft, filepath.Join(m.Dir, "objects.json"))
}
