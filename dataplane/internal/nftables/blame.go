package nftables

import (
	"cmp"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// drifts has the objects that are not as they should be.
type drifts map[object]backend.Drift

// blame finds the Services that drift affects. That means going through all their
// objects, so it is done only when there is drift.
type blame struct {
	family state.Family
	drifts drifts
	// lastUser has the latest Service that was found to use each object.
	lastUser map[object]state.Name
	found    []backend.Difference
}

func newBlame(family state.Family, d drifts) *blame {
	return &blame{family: family, drifts: d, lastUser: map[object]state.Name{}}
}

func (b *blame) consider(v version) {
	for o := range v.objects().all {
		if drift, drifted := b.drifts[o]; drifted && b.lastUser[o] != v.service.Name {
			b.found = append(b.found, backend.Difference{Service: v.service.Name, Object: o.describe(b.family), Drift: drift})
			b.lastUser[o] = v.service.Name
		}
	}
}

// differences has each object once for every Service that uses it, or once with no Service if none does.
func (b *blame) differences() []backend.Difference {
	for o, drift := range b.drifts {
		if b.lastUser[o] == "" {
			b.found = append(b.found, backend.Difference{Object: o.describe(b.family), Drift: drift})
		}
	}
	slices.SortFunc(b.found, func(x, y backend.Difference) int {
		return cmp.Or(cmp.Compare(x.Service, y.Service), cmp.Compare(x.Object, y.Object))
	})
	return b.found
}
