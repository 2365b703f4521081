package watch

import (
	"context"
	"math"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	apiwatch "k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

func withEachCache(t *testing.T, test func(*testing.T, cacheKind)) {
	for _, kind := range cacheKinds {
		t.Run(string(kind), func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, kind) }) })
	}
}

// plainLists keeps an informer from asking for its first listing as a watch.
type plainLists struct{}

func (plainLists) IsWatchListSemanticsUnSupported() bool { return true }

func withInformer(t *testing.T) func(*Options) {
	return func(o *Options) {
		slices := o.Client.DiscoveryV1().EndpointSlices("")
		o.Slices = cache.NewSharedInformer(cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				return slices.List(ctx, options)
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (apiwatch.Interface, error) {
				return slices.Watch(ctx, options)
			},
		}, plainLists{}), &discoveryv1.EndpointSlice{}, 0)
		go o.Slices.RunWithContext(t.Context())
	}
}

func TestAQuietClusterStaysFreshWithoutListings(t *testing.T) {
	withEachCache(t, func(t *testing.T, kind cacheKind) {
		start(t, kind).expectSound(5 * time.Minute)
		start(t, kind, withInformer(t)).expectSound(5 * time.Minute)
	})
}

func TestAReplicaIsStaleWhileNoEventsGetThrough(t *testing.T) {
	withEachCache(t, func(t *testing.T, kind cacheKind) {
		for _, r := range []replica{start(t, kind), start(t, kind, withInformer(t))} {
			r.set(fault{mute: isWatch})
			version, listings := r.change(), r.listed()
			r.within(40*time.Second, "it has listed, and is stale", func() bool { return r.has(version) && r.stale() })
			r.throughout(5*time.Minute, "it is stale", func() bool { return r.change() > 0 && r.stale() })
			if n := r.listed() - listings; n > 20 {
				t.Errorf("it has listed %d times", n)
			}
			r.set(fault{})
			version = r.change()
			r.within(time.Minute, "it has recovered", func() bool { return r.has(version) && !r.stale() })
		}
	})
}

func TestOneDeadWatchIsReplacedWithoutAListing(t *testing.T) {
	withEachCache(t, func(t *testing.T, kind cacheKind) {
		r := start(t, kind)
		r.set(fault{mute: isWatch})
		time.Sleep(1500 * time.Millisecond)
		r.set(fault{})
		version := r.change()
		r.within(20*time.Second, "it has caught up", func() bool { return r.has(version) })
		if r.listed() != 1 || r.stale() {
			t.Errorf("it has listed %d times, and its contact is %s old", r.listed(), r.ContactAge())
		}
	})
}

func TestAListingMakesUpForAnInformerThatIsStuck(t *testing.T) {
	withEachCache(t, func(t *testing.T, kind cacheKind) {
		r := start(t, kind, withInformer(t))
		r.set(fault{mute: isLastingWatch})
		version := r.change()
		r.within(40*time.Second, "it has caught up", func() bool { return r.has(version) })
	})
}

func TestSoundWatchesOutliveFailedReads(t *testing.T) {
	withEachCache(t, func(t *testing.T, kind cacheKind) {
		for _, r := range []replica{start(t, kind), start(t, kind, withInformer(t))} {
			for _, code := range []int{http.StatusTooManyRequests, http.StatusGatewayTimeout} {
				reads := 0
				r.set(fault{reply: func(request *http.Request) *http.Response {
					if isProbe(request) {
						if reads++; reads%4 == 0 {
							return reply(code, "")
						}
					}
					return nil
				}})
				r.expectSound(2 * time.Minute)
			}
		}
	})
}

func TestAPauseOfEtcdCostsNoConnectionAndNoListing(t *testing.T) {
	withEachCache(t, func(t *testing.T, kind cacheKind) {
		r := start(t, kind, func(o *Options) { o.CloseConnections = func() { t.Error("it has closed its connections") } })
		end := time.Now().Add(9 * time.Second)
		r.set(fault{delay: func(request *http.Request) time.Duration {
			if isProbe(request) {
				return time.Until(end)
			}
			return 0
		}})
		r.throughout(time.Minute, "it has listed once", func() bool { return r.listed() == 1 })
		r.expectSound(time.Minute)
	})
}

// The versions cannot show whether etcd was restored in the meantime.
func TestAnOutageThatBreaksTheWatchesEndsInAListing(t *testing.T) {
	withEachCache(t, func(t *testing.T, kind cacheKind) {
		for _, adjust := range [][]func(*Options){nil, {withInformer(t)}} {
			r := start(t, kind, adjust...)
			listings := r.listed()
			r.set(fault{reply: func(*http.Request) *http.Response { return reply(http.StatusBadGateway, "") }})
			r.within(12*time.Second, "it is stale", r.stale)
			time.Sleep(2 * time.Minute)
			r.set(fault{})
			r.within(20*time.Second, "it has listed, and is fresh", func() bool { return r.listed() > listings && !r.stale() })
		}
	})
}

func TestAListingThatWasDueAnywayEndsAnOutage(t *testing.T) {
	withEachCache(t, func(t *testing.T, kind cacheKind) {
		r := start(t, kind)
		r.set(fault{reply: func(request *http.Request) *http.Response {
			if isWatch(request) {
				return reply(http.StatusGone, "")
			}
			return reply(http.StatusBadGateway, "")
		}})
		// The running watches must end by themselves before the server can refuse them.
		time.Sleep(15 * time.Minute)
		listings := r.listed()
		r.set(fault{})
		r.within(50*time.Second, "it is fresh", func() bool { return !r.stale() })
		time.Sleep(time.Minute)
		if n := r.listed() - listings; n != 1 {
			t.Errorf("it has listed %d times", n)
		}
	})
}

func TestAVersionThatFallsEndsInOneListing(t *testing.T) {
	withEachCache(t, func(t *testing.T, kind cacheKind) {
		r := start(t, kind)
		r.locked(func() { r.version += 10000 })
		r.expectSound(time.Minute)
		r.locked(func() { r.version, r.changes = 1, r.changes[:1] })
		r.within(5*time.Second, "it has gone back", func() bool { return r.has(1) })
		r.expectSound(time.Minute)
	})
}

func TestListingsBackOff(t *testing.T) {
	for name, refused := range map[string]func(*http.Request) bool{
		"NoWatchCanResume": isWatch,
		"NoListingWorks":   func(r *http.Request) bool { return isWatch(r) || isSliceListing(r) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := start(t, oldEtcd)
				r.set(fault{reply: func(request *http.Request) *http.Response {
					if refused(request) {
						return reply(http.StatusGone, "")
					}
					return nil
				}})
				time.Sleep(7 * time.Minute)
				if n := r.listed(); n < 5 || n > 30 {
					t.Errorf("it has listed %d times", n)
				}
			})
		})
	}
}

var highest = state.Versions{Services: math.MaxUint64, Slices: math.MaxUint64, Nodes: math.MaxUint64}

func TestChangesPassAListingThatAnAgentCaused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := start(t, oldEtcd)
		r.set(fault{delay: func(request *http.Request) time.Duration {
			if isSliceListing(request) {
				return 30 * time.Second
			}
			return 0
		}})
		caughtUp := make(chan error)
		go func() { caughtUp <- r.CatchUp(t.Context(), "node", highest) }()
		r.within(time.Second, "it lists", func() bool { return r.listed() == 2 })
		version := r.change()
		r.within(2*time.Second, "it follows a change", func() bool { return r.has(version) })
		if err := <-caughtUp; err != nil || !r.has(version) {
			t.Errorf("the older listing has undone the change, or failed: %v", err)
		}
	})
}

func TestANodeThatKeepsCausingListingsSlowsOnlyItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := start(t, oldEtcd)
		for began := time.Now(); time.Since(began) < 5*time.Minute; {
			if err := r.CatchUp(t.Context(), "greedy", highest); err != nil {
				t.Fatal(err)
			}
		}
		if n := r.listed(); n > 20 {
			t.Errorf("it has listed %d times", n)
		}
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		if err := r.CatchUp(ctx, "other", highest); err != nil {
			t.Error(err)
		}
	})
}
