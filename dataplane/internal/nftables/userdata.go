package nftables

import (
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// This file writes what the kernel stores only for the nft program: the types
// of keys, and comments. Without them a listing of the table would be hard to
// read and could not be loaded again. The numbers are nft's and libnftnl's.

const (
	tagComment = 0 // of an element

	tagKeyOrder   = 0 // of a set
	tagDataOrder  = 1
	tagKeyTypeof  = 3
	tagDataTypeof = 4
	hostEndian    = 1
	bigEndian     = 2

	kindPayload = 7
	kindMeta    = 9
	kindConcat  = 13
	kindNumgen  = 23
)

// description is how nft knows a field: its data type, and the kind and
// arguments of the expression that gives it.
type description struct {
	dataType, kind uint32
	arguments      []uint32
}

var descriptions = [...][len(state.Families)]description{
	sourceAddr: {{7, kindPayload, []uint32{12, 11}}, {8, kindPayload, []uint32{13, 8}}},
	destAddr:   {{7, kindPayload, []uint32{12, 12}}, {8, kindPayload, []uint32{13, 9}}},
	protocol:   inBoth(description{12, kindMeta, []uint32{16}}),
	destPort:   inBoth(description{13, kindPayload, []uint32{11, 2}}),
	number:     inBoth(description{4, kindNumgen, []uint32{1, smallDraw, 0}}),
	priority:   inBoth(description{23, kindMeta, []uint32{2}}),
}

func inBoth(d description) [len(state.Families)]description { return [...]description{d, d} }

func typeOf(fields []field, family state.Family) (dataType uint32) {
	for _, f := range fields {
		dataType = dataType<<6 | descriptions[f][family].dataType
	}
	return dataType
}

// userData spells out a set's types only if its key has a number, the one type
// that nft has no name for.
func (s *set) userData(family state.Family) []byte {
	data := tagNumber(tagKeyOrder, byteOrder(s.key))
	if slices.Contains(s.key, number) {
		data = append(data, tag(tagKeyTypeof, typeofFields(s.key, family))...)
	}
	if fields := s.holds.fields(); fields != nil {
		data = append(data, tagNumber(tagDataOrder, byteOrder(fields))...)
		if slices.Contains(s.key, number) {
			data = append(data, tag(tagDataTypeof, typeofFields(fields, family))...)
		}
	}
	return data
}

// byteOrder returns zero for several fields, which each have their own.
func byteOrder(fields []field) uint32 {
	switch {
	case len(fields) > 1:
		return 0
	case fields[0] == priority:
		return hostEndian
	}
	return bigEndian
}

func typeofFields(fields []field, family state.Family) []byte {
	expression := func(kind uint32, data []byte) []byte { return append(tagNumber(0, kind), tag(1, data)...) }
	var parts []byte
	for i, f := range fields {
		var arguments []byte
		for j, argument := range descriptions[f][family].arguments {
			arguments = append(arguments, tagNumber(j, argument)...)
		}
		part := expression(descriptions[f][family].kind, arguments)
		if len(fields) == 1 {
			return part
		}
		parts = append(parts, tag(i, part)...)
	}
	return expression(kindConcat, parts)
}

func commentData(comment string) []byte { return tag(tagComment, append([]byte(comment), 0)) }

func parseComment(data []byte) string {
	if len(data) < 3 || data[0] != tagComment || data[1] == 0 || int(data[1]) > len(data)-2 {
		return ""
	}
	return string(data[2 : 1+int(data[1])])
}

func tag(name int, value []byte) []byte {
	return append([]byte{byte(name), byte(len(value))}, value...)
}

func tagNumber(name int, value uint32) []byte { return tag(name, hostOrder(value)) }
