package nftables

import "github.com/switchyard-proxy/switchyard/dataplane/internal/backend"

// plan is the writes that would make the kernel match the model.
type plan struct {
	repairs
	chains   []chainEdit
	elements [setCount]elementEdits
}

// elementEdits is the writes to one set.
type elementEdits struct {
	members []memberEdit
	lists   []listMove
}

type (
	chainEdit  = backend.Edit[string, chainDigest]
	memberEdit = backend.Edit[element, string]
)

type listMove struct {
	element
	move
}

func (m *model) plan() *plan {
	pl := &plan{repairs: m.repairs, chains: m.digests.Pending()}
	for _, edit := range m.members.Pending() {
		edits := &pl.elements[edit.Key.set]
		edits.members = append(edits.members, edit)
	}
	for e, l := range m.dirty {
		edits := &pl.elements[e.set]
		edits.lists = append(edits.lists, listMove{e, l.held.moveTo(l.want)})
	}
	return pl
}

// markWritten records that a plan was carried out.
func (m *model) markWritten(pl *plan) {
	for _, edit := range pl.chains {
		m.digests.Settle(edit.Key)
	}
	for _, edits := range pl.elements {
		for _, edit := range edits.members {
			m.members.Settle(edit.Key)
		}
		for _, l := range edits.lists {
			m.lists[l.element].held = l.next
			if len(l.next.endpoints) == 0 {
				delete(m.lists, l.element)
			}
		}
	}
	m.dirty, m.repairs = nil, repairs{}
}
