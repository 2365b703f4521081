package feed

import (
	"slices"

	"google.golang.org/grpc/mem"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// fragment is an encoded WatchResponse. Protobuf messages concatenate, so
// fragments that are shared and fragments that are not make one message
// without being encoded, or even copied, again. Having gRPC's type saves an
// allocation for each stream that sends one.
type fragment = mem.Buffer

// Message is one WatchResponse, in pieces that must not be changed.
type Message = mem.BufferSlice

// Encode returns a message that is not part of any revision.
func Encode(response *pb.WatchResponse) Message { return Message{encode(response)} }

func encode(response *pb.WatchResponse) fragment { return mem.SliceBuffer(state.Marshal(response)) }

func encodePatch(patch *pb.Patch) fragment {
	return encode(&pb.WatchResponse{Patches: []*pb.Patch{patch}})
}

// compressFrom is the number of changes from which a patch is worth compressing.
const compressFrom = 64

// encodeChanges returns one layer's part of a revision.
func encodeChanges(level state.Level, changes []*pb.Change, digest state.Digest) []fragment {
	patches := slices.Collect(state.Patches(level, changes))
	fragments := make([]fragment, len(patches))
	for i, patch := range patches {
		if len(patches) > 1 || len(changes) >= compressFrom {
			patch = state.Compress(patch)
		}
		if i == len(patches)-1 {
			patch.Digest = digest.Bytes()
		}
		fragments[i] = encodePatch(patch)
	}
	return fragments
}

// pack joins fragments, in order, into messages far below gRPC's 4 MB limit.
func pack(fragments []fragment) []Message {
	var messages []Message
	start, size := 0, 0
	for i, f := range fragments {
		if size += f.Len(); size >= state.PatchBytes || i == len(fragments)-1 {
			messages = append(messages, fragments[start:i+1])
			start, size = i+1, 0
		}
	}
	return messages
}
