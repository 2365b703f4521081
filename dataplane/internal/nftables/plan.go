package nftables

import (
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

// plan is the writes that would make the kernel match the model.
type plan struct {
	repairs
	chains []chainEdit
	// inner and frontends follow the order of innerSets and frontendSets.
	inner, frontends []setEdits
}

// setEdits is the writes to one set.
type setEdits struct {
	set     *set
	members []memberEdit
	lists   []listMove
}

type (
	chainEdit  = backend.Edit[string, chainDigest]
	memberEdit = backend.Edit[key, value]
)

type listMove struct {
	frontend key
	move
}

func (m *model) plan() *plan {
	return &plan{repairs: m.repairs, chains: m.digests.Pending(), inner: m.pending(innerSets), frontends: m.pending(frontendSets)}
}

func (m *model) pending(in []*set) (all []setEdits) {
	for _, s := range in {
		c := m.contents[s]
		edits := setEdits{s, c.members.Pending(), make([]listMove, 0, len(c.dirty))}
		for frontend, l := range c.dirty {
			edits.lists = append(edits.lists, listMove{frontend, l.held.moveTo(l.want)})
		}
		if len(edits.members)+len(edits.lists) > 0 {
			all = append(all, edits)
		}
	}
	return all
}

func (pl *plan) elements() []setEdits { return slices.Concat(pl.inner, pl.frontends) }

// markWritten records that a plan was carried out.
func (m *model) markWritten(pl *plan) {
	for _, edit := range pl.chains {
		m.digests.Settle(edit.Key)
	}
	for _, edits := range pl.elements() {
		c := m.contents[edits.set]
		for _, l := range edits.lists {
			c.lists[l.frontend].held = l.next
			if l.next.endpoints.Empty() {
				delete(c.lists, l.frontend)
			}
		}
		c.dirty = nil
	}
	for _, c := range m.contents {
		c.members.SettleAll()
	}
	m.repairs = repairs{}
}
