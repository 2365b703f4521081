package server

import (
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/feed"
)

// codec is gRPC's protobuf codec, except that it sends a feed.Message as it is.
type codec struct{ encoding.CodecV2 }

func newCodec() codec { return codec{encoding.GetCodecV2(proto.Name)} }

func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	if message, encoded := v.(feed.Message); encoded {
		return message, nil
	}
	return c.CodecV2.Marshal(v)
}
