package nftables

import (
	"context"
	"errors"
	"fmt"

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
	listSet  *set
}

// rejected is the error of a transaction that the kernel turned down.
type rejected struct {
	nfnetlink.Rejection
	subjects []object
	family   state.Family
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
		return fmt.Sprintf("at %s: %v", subject.describe(r.family), r.Rejection)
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
			w.err, w.subjects = rejected{rejection, w.subjects, w.family}, nil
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

func (w *writer) addSet(s *set) {
	spec := s.spec(w.family)
	w.message(unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, object{})
	w.String(unix.NFTA_SET_NAME, s.name)
	w.Uint32(unix.NFTA_SET_ID, uint32(len(w.subjects)))
	w.Uint32(unix.NFTA_SET_FLAGS, spec.flags)
	w.Uint32(unix.NFTA_SET_KEY_TYPE, typeOf(s.key, w.family))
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

func (w *writer) addRule(chain string, rule nfnetlink.Attrs) {
	w.message(unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_APPEND, object{chain: chain})
	w.String(unix.NFTA_RULE_CHAIN, chain)
	w.Bytes(unix.NFTA_RULE_EXPRESSIONS|unix.NLA_F_NESTED, rule)
}

// beginElement starts an element, or one slot of it. It extends the latest message
// if that has the same kind and set, and has room.
func (w *writer) beginElement(kind uint16, e element, slot key) nfnetlink.Nest {
	if w.onePerMessage || w.listKind != kind || w.listSet != e.set || w.Len()-int(w.list)+elementRoom > nfnetlink.MaxNest {
		var flags uint16
		if kind == unix.NFT_MSG_NEWSETELEM {
			flags = unix.NLM_F_CREATE
		}
		w.message(kind, flags, object{element: e})
		w.String(unix.NFTA_SET_ELEM_LIST_SET, e.set.name)
		w.list, w.listKind, w.listSet = w.Begin(unix.NFTA_SET_ELEM_LIST_ELEMENTS), kind, e.set
	}
	item := w.Begin(unix.NFTA_LIST_ELEM)
	putKey(&w.Builder, e.key+slot)
	return item
}

func putKey(b *nfnetlink.Builder, k key) {
	const catchAll = 1 << 1 // NFT_SET_ELEM_CATCHALL
	if k == "" {
		b.Uint32(unix.NFTA_SET_ELEM_FLAGS, catchAll)
	} else {
		putData(b, unix.NFTA_SET_ELEM_KEY, []byte(k))
	}
}

// putElement adds an element, and in the same transaction deletes the one that it replaces.
func (w *writer) putElement(e element, slot key, v value, replaces bool) {
	w.makeRoom(elementRoom)
	if replaces {
		w.deleteElement(e, slot)
	}
	item := w.beginElement(unix.NFT_MSG_NEWSETELEM, e, slot)
	switch {
	case e.set.holds == aChain:
		putVerdict(&w.Builder, unix.NFTA_SET_ELEM_DATA, unix.NFT_JUMP, string(v))
	case e.set.holds != aComment:
		putData(&w.Builder, unix.NFTA_SET_ELEM_DATA, []byte(v))
	case v != "":
		w.Bytes(unix.NFTA_SET_ELEM_USERDATA, commentData(string(v)))
	}
	w.End(item, w.list)
}

func (w *writer) deleteElement(e element, slot key) {
	item := w.beginElement(unix.NFT_MSG_DELSETELEM, e, slot)
	w.End(item, w.list)
}
