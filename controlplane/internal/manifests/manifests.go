// Package manifests fills the store from YAML and JSON files, in place of an API
// server. It applies the API's defaults and refuses what the API would refuse.
// It only reads the files, and knows nothing of views or streams.
package manifests

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/fsnotify/fsnotify"
	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/documents"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// scanPeriod catches the changes that cause no notification: a writer closing
	// a file, a link getting a new target, and anything on a network file system.
	scanPeriod = 250 * time.Millisecond
	// debounceTime lets the steps of one save land together.
	debounceTime = 10 * time.Millisecond
	// vanishTime is how long a file must stay away, since some editors save by
	// moving the old file aside first.
	vanishTime = 200 * time.Millisecond
)

// Source is the store.Source that reads a file, or the .yaml, .yml and .json files
// under a folder. A file that cannot be read keeps its last good content.
type Source struct {
	store  *store.Store
	agents labels.Selector
	path   string
	log    *zap.Logger

	files   map[string]*manifest
	loaded  bool
	failure atomic.Pointer[error]
	relists store.Relists
	// sliceless has the Services that were last found to have a selector and no slice.
	sliceless map[state.Name]bool
}

// New returns a source that does nothing until Run. The selector picks the Nodes that should run an agent.
func New(into *store.Store, path string, agents labels.Selector, log *zap.Logger) (*Source, error) {
	if info, err := os.Stat(path); err != nil {
		return nil, fmt.Errorf("reading manifests: %w", err)
	} else if !info.IsDir() && !info.Mode().IsRegular() && !documents.IsPipe(path) {
		return nil, fmt.Errorf("reading manifests: %s is not a regular file, a pipe or a folder", path)
	}
	m := &Source{store: into, agents: agents, path: filepath.Clean(path), log: log, files: map[string]*manifest{}, relists: make(store.Relists)}
	m.failure.Store(new(error))
	return m, nil
}

// ContactAge is always zero: the files are all there is to know.
func (m *Source) ContactAge() time.Duration { return 0 }

// CatchUp returns at once, because manifests have no order.
func (m *Source) CatchUp(context.Context, string, state.Versions) error { return nil }

// Read has nothing to read: every replica has its own copy of the files.
func (m *Source) Read(_ context.Context, service state.Name) (store.ConsistentRead, error) {
	return store.ConsistentRead{Service: service}, nil
}

// WaitObserved returns once the files, as they are now, have been published.
func (m *Source) WaitObserved(ctx context.Context, _ store.ConsistentRead) error {
	if err := m.relists.Request(ctx); err != nil {
		return err
	}
	return m.store.Drain(ctx)
}

// Failure returns what is wrong with the first file that cannot be read, or nil.
func (m *Source) Failure() error { return *m.failure.Load() }

// Run follows the files until ctx ends.
func (m *Source) Run(ctx context.Context) {
	var events <-chan fsnotify.Event
	var errs <-chan error
	watch := func(string) error { return nil }
	// Notifications only make it quicker, so it can do without them.
	if watcher, err := fsnotify.NewWatcher(); err == nil {
		defer watcher.Close()
		events, errs, watch = watcher.Events, watcher.Errors, watcher.Add
	}
	for waiting := []chan struct{}{}; ; {
		if m.scan(ctx, watch) {
			for _, met := range waiting {
				close(met)
			}
			waiting = nil
		}
		select {
		case met := <-m.relists:
			waiting = append(waiting, met)
		case <-events:
			for debounce := time.After(debounceTime); debounce != nil; {
				select {
				case <-events:
				case <-debounce:
					debounce = nil
				}
			}
		case <-errs:
		case <-time.After(scanPeriod):
		case <-ctx.Done():
			return
		}
	}
}

// scan reports whether the store now has exactly what the files say.
func (m *Source) scan(ctx context.Context, watch func(folder string) error) (complete bool) {
	paths, folders, err := findManifests(m.path)
	if err != nil {
		if previous := m.Failure(); previous == nil || previous.Error() != err.Error() {
			m.log.Error("Cannot read the manifests; the last good state stays", zap.Error(err))
		}
		m.failure.Store(&err)
		return false
	}
	for _, folder := range folders {
		_ = watch(folder)
	}
	changed, now := !m.loaded, time.Now()
	for _, path := range paths {
		file := m.files[path]
		if file == nil {
			file = &manifest{path: path, named: path == m.path}
			m.files[path] = file
		}
		file.missingSince = time.Time{}
		changed = file.refresh(ctx, m.agents, m.log) || changed
	}
	var failure error
	for _, path := range slices.Sorted(maps.Keys(m.files)) {
		file := m.files[path]
		if _, found := slices.BinarySearch(paths, path); !found {
			if file.missingSince.IsZero() {
				file.missingSince = now
			} else if now.Sub(file.missingSince) >= vanishTime {
				delete(m.files, path)
				changed = true
			}
		} else if err := file.failure(); failure == nil && err != nil {
			failure = fmt.Errorf("%s: %w", path, err)
		}
	}
	isManifest := func(path string) bool { return m.files[path].err == nil }
	if failure == nil && !m.loaded && len(paths) > 0 && !slices.ContainsFunc(paths, isManifest) {
		failure = fmt.Errorf("%s has no manifest: every file in it is passed over", m.path)
	}
	m.failure.Store(&failure)
	// Serving a first view without a broken file's Services would remove their rules.
	if changed && (m.loaded || failure == nil) {
		m.load()
		m.loaded = true
	}
	return failure == nil && len(m.files) == len(paths)
}

// load replaces the store's objects with those of all files. Of two objects
// with one name the later wins, as it would with kubectl apply.
func (m *Source) load() {
	all := newBatch()
	for _, path := range slices.Sorted(maps.Keys(m.files)) {
		file := m.files[path].content
		maps.Copy(all.Services, file.Services)
		maps.Copy(all.Slices, file.Slices)
		maps.Copy(all.Nodes, file.Nodes)
		maps.Copy(all.ServiceCIDRs, file.ServiceCIDRs)
	}
	m.warnOfSliceless(all)
	m.store.ReplaceAll(all)
}

// warnOfSliceless names, once, each Service that counts on a controller for its endpoints.
func (m *Source) warnOfSliceless(all objects.Batch) {
	sliceless := map[state.Name]bool{}
	for _, file := range m.files {
		for _, name := range file.selecting {
			if all.Services[name] != nil {
				sliceless[name] = true
			}
		}
	}
	for _, slice := range all.Slices {
		if slice != nil {
			delete(sliceless, slice.Service)
		}
	}
	fresh := slices.DeleteFunc(slices.Sorted(maps.Keys(sliceless)), func(name state.Name) bool { return m.sliceless[name] })
	warnOfEach(m.log, "A Service's selector is ignored, and it has no endpoints; write an EndpointSlice for it", "service", fresh)
	m.sliceless = sliceless
}
