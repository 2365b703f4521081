package watch

import (
	"context"
	"fmt"
	"strconv"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/pager"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/objects"
)

// object is a Kubernetes object.
type object interface {
	metav1.Object
	runtime.Object
}

// sink takes one kind of object into the store. client-go hands objects over
// untyped, so this is where they get their types back.
type sink interface {
	// takes reports whether an object is of the sink's kind, which put needs.
	takes(o runtime.Object) bool
	put(o object)
	remove(o object)
	// list reads all objects consistently. It converts a page at a time, so only
	// one page is held in full.
	list(ctx context.Context, list listFunc) (listing, error)
	Advance(version uint64)
	MarkListed(version uint64)
	Seen() uint64
}

// listing is all objects of one kind, which are not in the store yet.
type listing struct {
	version string
	// These put it there, with the table's methods of the same names.
	replace, refresh func()
}

// tableSink converts API objects of type O, and puts them into a table.
type tableSink[O object, K ~string, V any] struct {
	*store.Table[K, V]
	convert func(O) *V
}

func newSink[O object, K ~string, V any](table *store.Table[K, V], convert func(O) *V) sink {
	return tableSink[O, K, V]{table, convert}
}

func (t tableSink[O, K, V]) key(o object) K { return K(cache.MetaObjectToName(o).String()) }

func (t tableSink[O, K, V]) row(o O) store.Row[V] {
	return store.Row[V]{Object: t.convert(o), Version: parseVersion(o.GetResourceVersion())}
}

func (t tableSink[O, K, V]) takes(o runtime.Object) bool {
	_, ok := o.(O)
	return ok
}

func (t tableSink[O, K, V]) put(o object) {
	var trigger time.Time
	if slice, ok := o.(*discoveryv1.EndpointSlice); ok {
		trigger = objects.TriggerTime(slice)
	}
	t.Put(t.key(o), t.row(o.(O)), trigger)
}

func (t tableSink[O, K, V]) remove(o object) {
	t.Put(t.key(o), store.Row[V]{Version: parseVersion(o.GetResourceVersion())}, time.Time{})
}

func (t tableSink[O, K, V]) list(ctx context.Context, list listFunc) (listing, error) {
	var version string
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		page, err := list(ctx, metav1.NamespaceAll, options)
		switch {
		case err != nil:
			return nil, err
		case options.Continue != "" && (page.GetResourceVersion() != version || page.GetContinue() == options.Continue):
			return nil, fmt.Errorf("%w: a page does not follow from the one before", errMalformed)
		}
		version = page.GetResourceVersion()
		return page, nil
	})
	pages.PageSize, pages.PageBufferSize = 2000, 1
	rows := map[K]store.Row[V]{}
	if err := pages.EachListItem(ctx, metav1.ListOptions{}, func(item runtime.Object) error {
		o, ok := item.(O)
		if !ok {
			return fmt.Errorf("the listing holds a %T", item)
		}
		rows[t.key(o)] = t.row(o)
		return nil
	}); err != nil {
		return listing{}, err
	}
	return listing{
		version: version,
		replace: func() { t.Replace(rows, parseVersion(version)) },
		refresh: func() { t.Refresh(rows, parseVersion(version)) },
	}, nil
}

// parseVersion returns 0, which has no order, for a version that is no number.
func parseVersion(text string) uint64 {
	version, _ := strconv.ParseUint(text, 10, 64)
	return version
}
