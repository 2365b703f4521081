package nfnetlink

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"
)

// Batch builds a transaction, which the kernel applies whole or not at all.
// Attributes that are appended belong to the latest message.
type Batch struct {
	Builder
	conn     *Conn
	messages uint32
	latest   int // where the latest message starts
}

// NewBatch returns an empty Batch. It is empty again after Commit or Try.
func (c *Conn) NewBatch() *Batch { return &Batch{conn: c} }

// Message starts a message, such as NFT_MSG_NEWRULE.
func (b *Batch) Message(kind, flags uint16) {
	if b.messages == 0 {
		b.data = appendHeader(b.data, unix.NFNL_MSG_BATCH_BEGIN, 0, 0, unix.AF_UNSPEC)
	} else {
		b.endMessage()
	}
	b.messages++
	b.latest = len(b.data)
	b.data = appendHeader(b.data, unix.NFNL_SUBSYS_NFTABLES<<8|kind, flags, b.messages, b.conn.family)
}

// Commit applies the messages, if there are any. The error is a [Rejection] if
// the kernel said why it applied none. After any other, it may have applied all.
func (b *Batch) Commit() error { return b.send(true) }

// Try has the kernel check the messages as Commit would, and then discard them.
func (b *Batch) Try() error { return b.send(false) }

// Reset discards the messages.
func (b *Batch) Reset() {
	b.messages = 0
	b.Builder.Reset()
}

func (b *Batch) endMessage() {
	binary.NativeEndian.PutUint32(b.data[b.latest:], uint32(len(b.data)-b.latest))
}

func (b *Batch) send(commit bool) error {
	if b.messages == 0 {
		return nil
	}
	b.endMessage()
	if commit {
		b.data = appendHeader(b.data, unix.NFNL_MSG_BATCH_END, 0, 0, unix.AF_UNSPEC)
	}
	var rejection Rejection
	err := b.conn.exchange(b.data, func(r reply) {
		if errno := r.errno(); errno != 0 {
			rejection = append(rejection, Fault{Message: int(r.sequence) - 1, Errno: errno})
		}
	})
	b.Reset()
	if rejection != nil {
		return rejection
	}
	return err
}

// Rejection lists the faults in a transaction: at least the first, and as many
// more as fitted in the socket. Later ones may be effects of the first.
type Rejection []Fault

// Fault is the kernel's objection to one message.
type Fault struct {
	// Message counts from zero. It is -1 for the transaction as a whole.
	Message int
	Errno   unix.Errno
}

func (r Rejection) Error() string {
	return fmt.Sprintf("the kernel rejected a transaction: %v", r[0].Errno)
}

// Unwrap returns the first error number.
func (r Rejection) Unwrap() error { return r[0].Errno }
