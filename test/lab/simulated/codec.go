package simulated

import (
	"slices"

	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// message is a WatchResponse as it arrived.
type message struct {
	pb.WatchResponse
	size int
}

// codec reads a message. Unless it is to read all, it keeps only the last digest
// of each layer's patches: thousands of agents in one process would spend more
// processor time on the rest than the replica does on them.
type codec struct {
	encoding.CodecV2
	all bool
}

func fieldNumber(m proto.Message, name protoreflect.Name) protowire.Number {
	return m.ProtoReflect().Descriptor().Fields().ByName(name).Number()
}

var (
	patchesField = fieldNumber(&pb.WatchResponse{}, "patches")
	layerField   = fieldNumber(&pb.Patch{}, "layer")
	digestField  = fieldNumber(&pb.Patch{}, "digest")
)

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	m := v.(*message)
	m.size = data.Len()
	if c.all {
		return c.CodecV2.Unmarshal(data, &m.WatchResponse)
	}
	buffer := data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer buffer.Free()
	return eachField(buffer.ReadOnlyData(), func(number protowire.Number, field, value []byte) error {
		if number != patchesField {
			return proto.UnmarshalOptions{Merge: true}.Unmarshal(field, &m.WatchResponse)
		}
		patch, _ := protowire.ConsumeBytes(value)
		return m.readDigest(patch)
	})
}

// readDigest takes an encoded patch's digest into the message's one patch for that layer.
func (m *message) readDigest(patch []byte) error {
	var (
		layer  uint64
		digest []byte
	)
	err := eachField(patch, func(number protowire.Number, _, value []byte) error {
		switch number {
		case layerField:
			layer, _ = protowire.ConsumeVarint(value)
		case digestField:
			digest, _ = protowire.ConsumeBytes(value)
		}
		return nil
	})
	i := slices.IndexFunc(m.Patches, func(p *pb.Patch) bool { return p.GetLayer() == pb.Layer(layer) })
	if i < 0 {
		i, m.Patches = len(m.Patches), append(m.Patches, &pb.Patch{Layer: pb.Layer(layer)})
	}
	m.Patches[i].Digest = append(m.Patches[i].Digest[:0], digest...)
	return err
}

// eachField gives each encoded field whole, and the part of it after its tag.
func eachField(encoded []byte, visit func(number protowire.Number, field, value []byte) error) error {
	for len(encoded) > 0 {
		number, _, length := protowire.ConsumeField(encoded)
		if length < 0 {
			return protowire.ParseError(length)
		}
		if err := visit(number, encoded[:length], encoded[protowire.SizeTag(number):length]); err != nil {
			return err
		}
		encoded = encoded[length:]
	}
	return nil
}
