package examine

import (
	"context"
	"maps"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/kubeproxy"
)

func TestOnlyADifferenceThatOutlastsTheLagIsReal(t *testing.T) {
	const maxLag = 30 * time.Second
	for name, c := range map[string]struct {
		shows            func(since time.Duration) bool
		lasting, passing int
	}{
		"for ever":                  {func(time.Duration) bool { return true }, 1, 0},
		"until just before":         {func(since time.Duration) bool { return since < maxLag }, 0, 1},
		"again after a gap":         {func(since time.Duration) bool { return since < time.Second || since > 5*time.Second }, 0, 1},
		"only after a later change": {func(since time.Duration) bool { return since > 0 }, 0, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			began, steady := time.Now(), kubeproxy.Difference{Cause: "steady"}
			lasting, passing, err := watch(t.Context(), maxLag, func() (kubeproxy.Differences, error) {
				found := kubeproxy.Differences{steady: ""}
				if c.shows(time.Since(began)) {
					found[kubeproxy.Difference{Cause: name}] = ""
				}
				return found, nil
			})
			if delete(lasting, steady); err != nil || len(lasting) != c.lasting || len(passing) != c.passing || time.Since(began) != maxLag {
				t.Errorf("%s: after %s, %v last and %v have passed (%v)", name, time.Since(began), slices.Collect(maps.Keys(lasting)), passing, err)
			}
		})
	}
}

func TestReadingsRestInBetweenHoweverManyAsk(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e, began, ends := New(Options{}), time.Now(), make(chan error)
		for range 3 {
			go func() { ends <- e.paced(context.Background(), func() error { time.Sleep(time.Second); return nil }) }()
		}
		for range 3 {
			if err := <-ends; err != nil {
				t.Fatal(err)
			}
		}
		if took := time.Since(began); took != 7*time.Second {
			t.Errorf("three readings of a second took %s, want two rests of two seconds between them", took)
		}
	})
}
