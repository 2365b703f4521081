package watch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	apiwatch "k8s.io/apimachinery/pkg/watch"

	"github.com/switchyard-proxy/switchyard/internal/pause"
)

const (
	// deliveryPeriod is how often a watch is checked, and how long it gets to reach a version.
	deliveryPeriod = 5 * time.Second
	// gapWatchLife is just long enough for the bookmark that comes two seconds before a watch ends.
	gapWatchLife = 4 * time.Second
	// relistAfter is how long a watch may fail to deliver before a listing takes its place.
	relistAfter = 15 * time.Second
	// proofLife is how long a proof counts as contact. It covers two checks, and one that fails.
	proofLife = 25 * time.Second
)

var errUndelivered = errors.New("the watch does not deliver")

// proof says that the store had every change up to a version, which the API server had at a time.
type proof struct {
	version uint64
	at      time.Time
}

// delivers reports whether the watch is running, and has been proven of late.
func (r *reflector) delivers() bool {
	last := r.delivered.Load()
	return r.current.Load() && last != nil && (r.unversioned || time.Since(last.at) < proofLife)
}

// position returns the version up to which the store is known to have every change.
func (r *reflector) position() uint64 {
	// A listing may have gone back to before a proof's version.
	if last := r.delivered.Load(); !r.listedSince(last.at) {
		return max(r.sink.Seen(), last.version)
	}
	return r.sink.Seen()
}

// verifyDelivery keeps proving that the watch has brought all that the API server has.
//
// The target is the version of the server's cache, and not etcd's. With an old etcd the
// cache of a quiet resource stays behind for minutes, and so does every watch of it.
func (r *reflector) verifyDelivery(ctx context.Context) {
	var (
		doubted  bool // a listing may have reached the target in the watch's place
		gap      time.Duration
		warnings = rate.Sometimes{Interval: time.Minute}
	)
	for !r.unversioned && pause.For(ctx, gap) {
		gap = time.Second
		last := r.delivered.Load()
		if last == nil {
			continue
		}
		asked := time.Now()
		version, err := r.serverVersion(ctx, fromCache)
		target := proof{version, asked}
		if err == nil && !r.reach(ctx, target) {
			doubted = true
		}
		if err == nil && doubted {
			err = r.expectEvent(ctx)
		}
		if err == nil {
			doubted, gap = false, time.Until(asked.Add(deliveryPeriod))
			r.delivered.Store(&target)
		} else if time.Since(last.at) > proofLife && ctx.Err() == nil {
			warnings.Do(func() { r.log.Warn("Cannot show that the watch delivers", zap.Error(err)) })
		}
		if doubted {
			gap = deliveryPeriod
		}
	}
}

// reach returns once the store has every change up to the target, or ctx ends. It
// reports whether the watch got there without help.
func (r *reflector) reach(ctx context.Context, target proof) (unaided bool) {
	reached := func() bool { return r.position() >= target.version || r.listedSince(target.at) }
	for unaided = true; !reached(); {
		before := r.position()
		if !pause.For(ctx, deliveryPeriod) || reached() {
			break
		}
		err := r.expectNoChange(ctx, target.version)
		if err == nil {
			break
		}
		// A watch that moves is only slow, and a request that is refused says nothing of it.
		if !errors.Is(err, errUndelivered) || r.position() != before || r.listing.Load() || ctx.Err() != nil {
			continue
		}
		unaided = false
		if time.Since(target.at) < relistAfter {
			r.log.Warn("The watch is behind the API server", zap.Error(err))
			r.reopen.Raise()
		} else {
			r.log.Warn("The watch is still behind the API server; listing again", zap.Error(err))
			_ = r.relist(ctx)
		}
	}
	return unaided
}

// expectNoChange shows that nothing has changed between the store's position and a
// version, which is usual: versions also rise with changes to other objects. It opens a
// second, short watch, because one that lasts gets a bookmark only once a minute.
func (r *reflector) expectNoChange(ctx context.Context, version uint64) error {
	began := time.Now()
	limited, cancel := context.WithTimeout(ctx, gapWatchLife+2*time.Second)
	defer cancel()
	w, err := r.watch(limited, metav1.NamespaceAll, metav1.ListOptions{
		ResourceVersion: strconv.FormatUint(r.position(), 10), AllowWatchBookmarks: true, TimeoutSeconds: new(int64(gapWatchLife.Seconds())),
	})
	if cannotResume(err) || limited.Err() != nil {
		return fmt.Errorf("%w: a second watch cannot start", errUndelivered)
	} else if err != nil {
		return err
	}
	defer w.Stop()
	for {
		kind, at, err := r.nextEvent(limited, w)
		switch {
		case errors.Is(err, io.EOF) && time.Since(began) >= gapWatchLife:
			// A server that runs without its cache sends no bookmarks. Its silence
			// will do, if events can get through.
			return r.expectEvent(ctx)
		case err != nil:
			return fmt.Errorf("%w: a second watch gives %w", errUndelivered, err)
		case at > version || (at == version && kind == apiwatch.Bookmark):
			return nil
		case kind != apiwatch.Bookmark:
			return fmt.Errorf("%w: it has missed the change at version %d", errUndelivered, at)
		}
	}
}

// expectEvent shows that events can get through. It watches one object from no
// version in particular, which makes the server send that object at once.
func (r *reflector) expectEvent(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	first, err := r.list(ctx, metav1.NamespaceAll, metav1.ListOptions{Limit: 1})
	if err != nil {
		return err
	}
	items, err := meta.ExtractList(first)
	if err != nil || len(items) == 0 {
		return err
	}
	o := items[0].(object)
	w, err := r.watch(ctx, o.GetNamespace(), metav1.ListOptions{
		ResourceVersion: string(fromCache), FieldSelector: fields.OneTermEqualSelector("metadata.name", o.GetName()).String(),
	})
	if err != nil {
		return err
	}
	defer w.Stop()
	if _, _, err := r.nextEvent(ctx, w); err != nil {
		return fmt.Errorf("%w: a watch of %s gives %w", errUndelivered, o.GetName(), err)
	}
	return nil
}

// nextEvent gives io.EOF only if the server has ended the watch.
func (r *reflector) nextEvent(ctx context.Context, w apiwatch.Interface) (_ apiwatch.EventType, version uint64, _ error) {
	var event apiwatch.Event
	select {
	case event = <-w.ResultChan():
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		return "", 0, errors.New("no event in time")
	}
	o, err := r.checkEvent(event)
	if err != nil {
		return "", 0, err
	}
	return event.Type, parseVersion(o.GetResourceVersion()), nil
}
