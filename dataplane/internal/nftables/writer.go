package nftables

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// transactionSize is where a write is split. It bounds our memory and how long
	// others wait for the kernel's lock, and fits the default socket buffer.
	transactionSize = 200 << 10
	// elementRoom is enough to delete any element and add it again.
	elementRoom = 1024
)

// writer turns objects into messages, and sends them in as many transactions as
// it takes. After a failure it sends nothing more until err is cleared.
type writer struct {
	*nfnetlink.Batch
	table  string
	family state.Family

	ctx context.Context
	err error
	// subjects says what each message of the transaction is about.
	subjects []object
	// onePerMessage gives each element its own message, so that an error names the element.
	onePerMessage bool
	// list is the latest message's list of elements, if listKind is not zero.
	list     nfnetlink.Nest
	listKind uint16
	listSet  set
}

// rejected is the error of a transaction that the kernel turned down.
type rejected struct {
	nfnetlink.Rejection
	subjects []object
}

// subject returns what a fault is about, or the zero object.
func (r rejected) subject(fault nfnetlink.Fault) object {
	if fault.Message < 0 || fault.Message >= len(r.subjects) {
		return object{}
	}
	return r.subjects[fault.Message]
}

func (r rejected) Error() string {
	if subject := r.subject(r.Rejection[0]); subject != (object{}) {
		return fmt.Sprintf("at %s: %v", subject, r.Rejection)
	}
	return r.Rejection.Error()
}

// flush ends the transaction, and returns the first error since err was cleared.
func (w *writer) flush() error {
	if w.err == nil && w.Len() > 0 {
		w.err = w.ctx.Err()
		if w.err == nil {
			w.err = w.Commit()
		}
		if rejection, ok := errors.AsType[nfnetlink.Rejection](w.err); ok {
			w.err, w.subjects = rejected{rejection, w.subjects}, nil
		}
	}
	w.Reset()
	w.subjects, w.listKind = w.subjects[:0], 0
	return w.err
}

// makeRoom starts a new transaction unless the next size bytes fit in this one.
func (w *writer) makeRoom(size int) {
	if w.Len()+size > transactionSize {
		_ = w.flush() // the error stays in w.err
	}
}

func (w *writer) message(kind, flags uint16, subject object) {
	w.Message(kind, flags)
	w.String(unix.NFTA_TABLE_NAME, w.table)
	w.subjects, w.listKind = append(w.subjects, subject), 0
}

// putTable makes the table, or wakes it if it is dormant.
func (w *writer) putTable() {
	w.message(unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE, object{})
	w.Uint32(unix.NFTA_TABLE_FLAGS, 0)
}

func (w *writer) deleteTable() { w.message(unix.NFT_MSG_DELTABLE, 0, object{}) }

func (w *writer) addSet(s set) {
	spec := s.spec(w.family)
	w.message(unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, object{})
	w.String(unix.NFTA_SET_NAME, sets[s].name)
	w.Uint32(unix.NFTA_SET_ID, uint32(s))
	w.Uint32(unix.NFTA_SET_FLAGS, spec.flags)
	w.Uint32(unix.NFTA_SET_KEY_TYPE, typeOf(sets[s].key, w.family))
	w.Uint32(unix.NFTA_SET_KEY_LEN, spec.keySize)
	if spec.dataType != 0 {
		w.Uint32(unix.NFTA_SET_DATA_TYPE, spec.dataType)
		w.Uint32(unix.NFTA_SET_DATA_LEN, spec.dataSize)
	}
	if spec.limit != 0 {
		description := w.Begin(unix.NFTA_SET_DESC)
		w.Uint32(unix.NFTA_SET_DESC_SIZE, spec.limit)
		w.End(description)
	}
	w.Bytes(unix.NFTA_SET_USERDATA, s.userData(w.family))
}

func (w *writer) deleteSet(name string) {
	w.message(unix.NFT_MSG_DELSET, 0, object{})
	w.String(unix.NFTA_SET_NAME, name)
}

// chainMessage is the most bytes that a message about a chain takes, without its rules.
func chainMessage(name string) int { return nfnetlink.HeaderSize + len(tableName) + len(name) + 16 }

// chainRoom is the most bytes that it takes to replace a chain's rules and set its hook.
func chainRoom(name string, c chainDigest) int { return (c.rules+4)*chainMessage(name) + c.bytes }

// putChain makes a chain, or resets the policy of one that exists.
func (w *writer) putChain(c chain) {
	w.message(unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE, object{chain: c.name})
	w.String(unix.NFTA_CHAIN_NAME, c.name)
	if c.hook != (hook{}) {
		at := w.Begin(unix.NFTA_CHAIN_HOOK)
		w.Uint32(unix.NFTA_HOOK_HOOKNUM, c.hook.number)
		w.Uint32(unix.NFTA_HOOK_PRIORITY, uint32(c.hook.priority))
		w.End(at)
		w.String(unix.NFTA_CHAIN_TYPE, c.hook.chainType())
		w.Uint32(unix.NFTA_CHAIN_POLICY, policyAccept)
	}
}

func (w *writer) deleteChain(name string) {
	w.message(unix.NFT_MSG_DELCHAIN, 0, object{chain: name})
	w.String(unix.NFTA_CHAIN_NAME, name)
}

func (w *writer) emptyChain(name string) {
	w.message(unix.NFT_MSG_DELRULE, 0, object{chain: name})
	w.String(unix.NFTA_RULE_CHAIN, name)
}

func (w *writer) addRules(chain string, r *rules) {
	for rule := range r.Attrs().Values() {
		w.message(unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_APPEND, object{chain: chain})
		w.String(unix.NFTA_RULE_CHAIN, chain)
		w.Bytes(unix.NFTA_RULE_EXPRESSIONS|unix.NLA_F_NESTED, rule)
	}
}

// beginItem starts an element. It extends the latest message if that has the same
// kind and set, and has room.
func (w *writer) beginItem(kind uint16, in set, subject object) nfnetlink.Nest {
	if w.onePerMessage || w.listKind != kind || w.listSet != in || w.Len()-int(w.list)+elementRoom > nfnetlink.MaxNest {
		var flags uint16
		if kind == unix.NFT_MSG_NEWSETELEM {
			flags = unix.NLM_F_CREATE
		}
		w.message(kind, flags, subject)
		w.String(unix.NFTA_SET_ELEM_LIST_SET, sets[in].name)
		w.list, w.listKind, w.listSet = w.Begin(unix.NFTA_SET_ELEM_LIST_ELEMENTS), kind, in
	}
	return w.Begin(unix.NFTA_LIST_ELEM)
}

func (w *writer) beginElement(kind uint16, e element, slot uint32) nfnetlink.Nest {
	item := w.beginItem(kind, e.set, object{element: e})
	putData(&w.Builder, unix.NFTA_SET_ELEM_KEY, appendFields(make([]byte, 0, maxKeySize), sets[e.set].key, e.Socket, slot))
	return item
}

func (w *writer) addMember(e element, text string) {
	item := w.beginElement(unix.NFT_MSG_NEWSETELEM, e, 0)
	if sets[e.set].holds == aChain {
		putVerdict(&w.Builder, unix.NFTA_SET_ELEM_DATA, unix.NFT_JUMP, text)
	} else if text != "" {
		w.Bytes(unix.NFTA_SET_ELEM_USERDATA, commentData(text))
	}
	w.End(item, w.list)
}

func (w *writer) addEndpoint(e element, slot uint32, endpoint netip.AddrPort) {
	item := w.beginElement(unix.NFT_MSG_NEWSETELEM, e, slot)
	target := state.Socket{Addr: endpoint.Addr(), Port: endpoint.Port()}
	putData(&w.Builder, unix.NFTA_SET_ELEM_DATA, appendFields(make([]byte, 0, maxKeySize), endpointFields, target, 0))
	w.End(item, w.list)
}

func (w *writer) deleteElement(e element, slot uint32) {
	item := w.beginElement(unix.NFT_MSG_DELSETELEM, e, slot)
	w.End(item, w.list)
}

func (w *writer) deleteForeign(a foreignElement) {
	item := w.beginItem(unix.NFT_MSG_DELSETELEM, a.set, object{})
	w.Append(a.identity)
	w.End(item, w.list)
}
