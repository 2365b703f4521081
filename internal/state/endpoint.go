package state

import (
	"errors"
	"math"
	"net/netip"

	"google.golang.org/protobuf/encoding/protowire"
)

// The field numbers of pb.EndpointRecord. Most of a view is endpoints,
// so these records bypass the generated code.
const (
	endpointPortName protowire.Number = iota + 1
	endpointRole
	endpointAddress
	endpointPort
	endpointDraining
	endpointUnplaced
)

// Encode returns the endpoint's record.
func (e Endpoint) Encode() Record {
	var scratch [96]byte
	b := scratch[:0]
	if e.PortName != "" {
		b = protowire.AppendString(protowire.AppendTag(b, endpointPortName, protowire.BytesType), e.PortName)
	}
	b = appendNumber(b, endpointRole, uint64(e.Role))
	wide := e.Target.Addr().As16()
	b = protowire.AppendTag(b, endpointAddress, protowire.BytesType)
	b = protowire.AppendBytes(b, wide[len(wide)-e.Target.Addr().BitLen()/8:])
	b = appendNumber(b, endpointPort, uint64(e.Target.Port()))
	b = appendNumber(b, endpointDraining, protowire.EncodeBool(e.Draining))
	return Record(appendNumber(b, endpointUnplaced, protowire.EncodeBool(e.Unplaced)))
}

func appendNumber(b []byte, field protowire.Number, value uint64) []byte {
	if value == 0 {
		return b
	}
	return protowire.AppendVarint(protowire.AppendTag(b, field, protowire.VarintType), value)
}

// DecodeEndpoint reads an endpoint's record, passing over unknown fields.
func DecodeEndpoint(record Record) (Endpoint, error) {
	var (
		e       Endpoint
		addr    netip.Addr
		port    uint64
		scratch [96]byte
	)
	for b := append(scratch[:0], record...); len(b) > 0; {
		field, kind, tagLen := protowire.ConsumeTag(b)
		if tagLen < 0 {
			return Endpoint{}, protowire.ParseError(tagLen)
		}
		b = b[tagLen:]
		valueLen := protowire.ConsumeFieldValue(field, kind, b)
		if valueLen < 0 {
			return Endpoint{}, protowire.ParseError(valueLen)
		}
		switch kind {
		case protowire.BytesType:
			value, _ := protowire.ConsumeBytes(b)
			switch field {
			case endpointPortName:
				end := len(record) - len(b) + valueLen
				e.PortName = string(record[end-len(value) : end])
			case endpointAddress:
				addr, _ = netip.AddrFromSlice(value)
			}
		case protowire.VarintType:
			value, _ := protowire.ConsumeVarint(b)
			switch field {
			case endpointRole:
				e.Role = Role(value)
			case endpointPort:
				port = value
			case endpointDraining:
				e.Draining = value != 0
			case endpointUnplaced:
				e.Unplaced = value != 0
			}
		}
		b = b[valueLen:]
	}
	if !addr.IsValid() || port == 0 || port > math.MaxUint16 {
		return Endpoint{}, errors.New("an endpoint has no valid address and port")
	}
	e.Target = netip.AddrPortFrom(addr, uint16(port))
	return e, nil
}
