package nfnetlink

import (
	"bytes"
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// MaxNest is the most that one attribute can hold, because its length has 16 bits.
const MaxNest = 1<<16 - 1 - unix.SizeofNlAttr

// Builder appends attributes. Numbers are in network order, as nf_tables wants.
type Builder struct{ data []byte }

// Nest is the place of an attribute that holds others.
type Nest int

// Attrs returns what has been built. It is valid until the next change.
func (b *Builder) Attrs() Attrs { return b.data }

func (b *Builder) Len() int { return len(b.data) }

// Reset empties the Builder and keeps its memory.
func (b *Builder) Reset() { b.data = b.data[:0] }

func (b *Builder) Uint16(kind, value uint16) { b.Bytes(kind, []byte{byte(value >> 8), byte(value)}) }

func (b *Builder) Uint32(kind uint16, value uint32) {
	b.header(kind, 4)
	b.data = binary.BigEndian.AppendUint32(b.data, value)
}

func (b *Builder) Uint64(kind uint16, value uint64) {
	b.header(kind, 8)
	b.data = binary.BigEndian.AppendUint64(b.data, value)
}

// String appends text and its closing zero.
func (b *Builder) String(kind uint16, value string) {
	b.header(kind, len(value)+1)
	b.data = append(append(b.data, value...), 0)
	b.pad()
}

// Bytes appends a value as it is.
func (b *Builder) Bytes(kind uint16, value []byte) {
	b.header(kind, len(value))
	b.data = append(b.data, value...)
	b.pad()
}

// Append adds attributes that were built elsewhere.
func (b *Builder) Append(attrs Attrs) { b.data = append(b.data, attrs...) }

// Begin opens an attribute that holds others.
func (b *Builder) Begin(kind uint16) Nest {
	b.header(kind|unix.NLA_F_NESTED, 0)
	return Nest(len(b.data) - unix.SizeofNlAttr)
}

// End makes nests reach to the end of what has been built. It can be called
// again to extend them, up to [MaxNest].
func (b *Builder) End(nests ...Nest) {
	for _, nest := range nests {
		binary.NativeEndian.PutUint16(b.data[nest:], uint16(len(b.data)-int(nest)))
	}
}

func (b *Builder) header(kind uint16, size int) {
	b.data = binary.NativeEndian.AppendUint16(b.data, uint16(unix.SizeofNlAttr+size))
	b.data = binary.NativeEndian.AppendUint16(b.data, kind)
}

func (b *Builder) pad() {
	for len(b.data)%unix.NLA_ALIGNTO != 0 {
		b.data = append(b.data, 0)
	}
}

// Attrs is a run of attributes, or the value of one. Reading never fails: what
// is absent or malformed reads as nil, zero or the empty string.
type Attrs []byte

// Cut returns the value of the first attribute, and those after it. The value
// is nil only if there is none.
func (a Attrs) Cut() (value, rest Attrs) {
	if len(a) < unix.SizeofNlAttr {
		return nil, nil
	}
	size := int(binary.NativeEndian.Uint16(a))
	if size < unix.SizeofNlAttr || size > len(a) {
		return nil, nil
	}
	return a[unix.SizeofNlAttr:size], a[min(align(size), len(a)):]
}

// Values yields the value of each attribute.
func (a Attrs) Values() iter.Seq[Attrs] {
	return func(yield func(Attrs) bool) {
		for value, rest := a.Cut(); value != nil && yield(value); {
			value, rest = rest.Cut()
		}
	}
}

// Get returns the value of the first attribute of a kind.
func (a Attrs) Get(kind uint16) Attrs {
	for {
		value, rest := a.Cut()
		if value == nil || a.kind() == kind {
			return value
		}
		a = rest
	}
}

// SubsetOf reports whether other has every attribute of a, at any depth, with the same
// value. Bytes cannot be compared, because the kernel adds defaults to what it is sent
// and changes the order. a must come from a [Builder], and must not repeat a kind.
func (a Attrs) SubsetOf(other Attrs) bool {
	for {
		value, rest := a.Cut()
		if value == nil {
			return true
		}
		theirs := other.Get(a.kind())
		nested := binary.NativeEndian.Uint16(a[2:])&unix.NLA_F_NESTED != 0
		if theirs == nil || nested && !value.SubsetOf(theirs) || !nested && !bytes.Equal(value, theirs) {
			return false
		}
		a = rest
	}
}

// Uint32 reads a number of up to four bytes.
func (a Attrs) Uint32() (value uint32) {
	for i := 0; i < len(a) && len(a) <= 4; i++ {
		value = value<<8 | uint32(a[i])
	}
	return value
}

func (a Attrs) Text() string { return string(bytes.TrimSuffix(a, []byte{0})) }

func (a Attrs) kind() uint16 {
	return binary.NativeEndian.Uint16(a[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
}

func align(size int) int { return (size + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1) }
