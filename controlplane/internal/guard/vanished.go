package guard

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	maxVanishedHold = time.Minute
	// deletionBurst is how long before the last slice the others may have gone, and be held with it.
	// Slices are deleted one by one, and the last alone may have too few endpoints for the load.
	deletionBurst = 10 * time.Second
)

// lossKey has a family, because the controller leaves a slice in each.
type lossKey struct {
	service state.Name
	family  state.Family
}

// loss is the slices that a Service has lost of late.
type loss struct {
	uid     types.UID
	deleted map[state.Name]deletion
	// justDeleted says that a slice has gone since the loss was last judged.
	justDeleted bool
	// since and until are zero unless the slices are held.
	since, until time.Time
	announced    bool
}

type deletion struct {
	slice *objects.Slice
	at    time.Time
}

func (l *loss) held() bool { return !l.until.IsZero() }

// followLoss takes in a slice's change. Either version may be nil. A deletion that is not
// ordered comes from a listing, and may be so old that other pods have the slice's IPs.
func (g *Guard) followLoss(old, next *objects.Slice, ordered bool, now time.Time) {
	if old == nil && next != nil {
		g.supersede(next)
	}
	if old == nil || next != nil || !ordered {
		return
	}
	key, object := lossKey{old.Service, old.Family}, g.services[old.Service].object
	if object == nil || !object.WantsSlices {
		return
	}
	if g.losses[key] == nil {
		g.losses[key] = &loss{uid: object.UID, deleted: map[state.Name]deletion{}}
	}
	l := g.losses[key]
	if old.Usable() {
		l.deleted[old.Name] = deletion{old, now}
	}
	l.justDeleted = true
}

// supersede forgets a deleted slice whose name is in use again.
func (g *Guard) supersede(next *objects.Slice) {
	for _, owner := range [...]state.Name{next.Service, cmp.Or(g.vanished[next.Name], next).Service} {
		for _, family := range state.Families {
			if l := g.losses[lossKey{owner, family}]; l != nil {
				delete(l.deleted, next.Name)
			}
		}
	}
	delete(g.vanished, next.Name)
}

// lacksSlices reports whether the controller owes the Service a slice in the family.
func (g *Guard) lacksSlices(key lossKey, uid types.UID) bool {
	s := g.services[key.service]
	return s.guarded() && s.object.WantsSlices && s.object.UID == uid && s.slices[key.family] == 0 &&
		slices.ContainsFunc(s.object.Spec.Families, func(a state.Addresses) bool { return state.FamilyOf(a.ClusterIP) == key.family })
}

// judgeLoss begins or ends one hold.
func (g *Guard) judgeLoss(key lossKey, now time.Time) {
	l := g.losses[key]
	if l == nil {
		return
	}
	lacks, justDeleted := g.lacksSlices(key, l.uid), take(&l.justDeleted)
	if l.held() && !now.Before(l.until) {
		for name := range l.deleted {
			g.spent[holdID{slice: name}] = now
		}
	}
	if l.held() && (!lacks || !now.Before(l.until) || len(l.deleted) == 0) {
		g.release(key, l)
	}
	if !l.held() {
		maps.DeleteFunc(l.deleted, func(_ state.Name, d deletion) bool { return now.Sub(d.at) > deletionBurst })
	}
	switch {
	case len(l.deleted) == 0:
		delete(g.losses, key)
	case lacks && justDeleted:
		g.holdLoss(l, now, now.Add(maxVanishedHold))
	case l.held() && !l.announced && now.Sub(l.since) >= noticeDelay:
		l.announced = true
		g.notices = append(g.notices, Notice{Hold: g.describeLoss(key, l, now), Service: g.services[key.service].object})
	}
}

func (g *Guard) holdLoss(l *loss, now, until time.Time) {
	l.since, l.until = now, until
	for name, d := range l.deleted {
		g.vanished[name], g.edited[name] = d.slice, true
	}
}

func (g *Guard) release(key lossKey, l *loss) {
	if !l.held() {
		return
	}
	for name, d := range l.deleted {
		// Another Service may have had a slice of that name since.
		if g.edited[name] = true; g.vanished[name] == d.slice {
			delete(g.vanished, name)
		}
	}
	if l.announced {
		g.notices = append(g.notices, Notice{Hold: &pb.Hold{Reason: pb.Hold_REASON_SLICES_VANISHED, Subject: string(key.service), Enforced: g.mode == Hold}, Ended: true})
	}
	l.since, l.until, l.announced = time.Time{}, time.Time{}, false
}
