package nfnetlink

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func build(fill func(*Builder)) Attrs {
	var b Builder
	fill(&b)
	return b.Attrs()
}

// sample has a value of each type, and values whose length needs padding.
var sample = build(func(b *Builder) {
	b.Uint32(1, 0x01020304)
	b.String(2, "table")
	nest := b.Begin(3)
	b.Bytes(1, []byte{7})
	b.Uint64(2, 1<<40)
	b.End(nest)
	b.Bytes(4, nil)
})

func TestAttributesAreEncodedAsALibraryEncodesThem(t *testing.T) {
	e := netlink.NewAttributeEncoder()
	e.ByteOrder = binary.BigEndian
	e.Uint32(1, 0x01020304)
	e.String(2, "table")
	e.Nested(3, func(e *netlink.AttributeEncoder) error {
		e.Uint8(1, 7)
		e.Uint64(2, 1<<40)
		return nil
	})
	e.Bytes(4, nil)
	want, err := e.Encode()
	if err != nil || !bytes.Equal(sample, want) {
		t.Errorf("built %x, want %x (%v)", []byte(sample), want, err)
	}
}

func TestAttributesReadBackAndAbsentOnesReadAsZero(t *testing.T) {
	if number, text, inner := sample.Get(1).Uint32(), sample.Get(2).Text(), sample.Get(3).Get(1); number != 0x01020304 || text != "table" || !bytes.Equal(inner, []byte{7}) {
		t.Errorf("read %#x, %q and %v", number, text, inner)
	}
	if sample.Get(4) == nil {
		t.Error("an empty attribute reads as absent")
	}
	if absent := sample.Get(9).Get(1); absent != nil || absent.Uint32() != 0 || absent.Text() != "" {
		t.Errorf("an absent attribute reads as %v", absent)
	}
	if number := sample.Get(2).Uint32(); number != 0 {
		t.Errorf("text reads as the number %d", number)
	}
}

func TestASubsetIgnoresOnlyOrderAndAdditions(t *testing.T) {
	nested := func(b *Builder, values ...uint32) {
		nest := b.Begin(2)
		for i, value := range values {
			b.Uint32(uint16(1+i), value)
		}
		b.End(nest)
	}
	ours := build(func(b *Builder) { b.Uint32(1, 1); nested(b, 5); b.Bytes(3, nil) })
	for _, c := range []struct {
		name   string
		theirs func(*Builder)
		want   bool
	}{
		{"another order", func(b *Builder) { b.Bytes(3, nil); nested(b, 5); b.Uint32(1, 1) }, true},
		{"added defaults", func(b *Builder) { b.Uint32(1, 1); nested(b, 5, 0); b.Bytes(3, nil); b.Uint32(4, 0) }, true},
		{"another value", func(b *Builder) { b.Uint32(1, 2); nested(b, 5); b.Bytes(3, nil) }, false},
		{"another nested value", func(b *Builder) { b.Uint32(1, 1); nested(b, 6); b.Bytes(3, nil) }, false},
		{"a missing empty attribute", func(b *Builder) { b.Uint32(1, 1); nested(b, 5) }, false},
	} {
		if got := ours.SubsetOf(build(c.theirs)); got != c.want {
			t.Errorf("with %s, SubsetOf = %t", c.name, got)
		}
	}
}

// Any bytes can be read, and attributes that a library can encode again give its values.
func FuzzAttrs(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte(sample[:len(sample)-5]))
	f.Add(make([]byte, 8))
	f.Fuzz(func(t *testing.T, data []byte) {
		attrs := Attrs(slices.Clip(data))
		values := slices.Collect(attrs.Values())
		if sample.SubsetOf(attrs) && attrs.Get(2).Text() != "table" {
			t.Errorf("%x is taken to contain the sample", data)
		}
		want, err := netlink.UnmarshalAttributes(data)
		if again, _ := netlink.MarshalAttributes(want); err != nil || !bytes.Equal(again, data) {
			return
		}
		if !slices.EqualFunc(values, want, func(got Attrs, want netlink.Attribute) bool { return bytes.Equal(got, want.Data) }) {
			t.Fatalf("read %x, want %x", values, want)
		}
		first := map[uint16][]byte{}
		for _, a := range slices.Backward(want) {
			first[a.Type&^(unix.NLA_F_NESTED|unix.NLA_F_NET_BYTEORDER)] = a.Data
		}
		for kind, value := range first {
			if got := attrs.Get(kind); got == nil || !bytes.Equal(got, value) {
				t.Errorf("Get(%d) = %x, want %x", kind, []byte(got), value)
			}
		}
	})
}
