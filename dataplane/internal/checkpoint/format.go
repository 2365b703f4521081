package checkpoint

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// A checkpoint is the magic, the format's version in four big-endian bytes, a
// Hello that names the node, the WatchResponses of one update that builds the
// view from nothing, perhaps a Change with the last known NodeRecord, and the SHA-256
// of all that. Each message follows its length as a varint. Records keep the bytes
// that they arrived as. The first release stops reading at the end of the update.
const (
	magic         = "SWYDCKPT"
	formatVersion = 1
	// changesAtOnce bounds what is encoded, and so held twice, at one time.
	changesAtOnce = 512
)

// Checkpoint is what an agent needs in order to start alone.
type Checkpoint struct {
	Node     string
	View     *state.View
	Versions state.Versions
	// LastNode is what was last known of the Node, or nil. The view may have less.
	LastNode *state.Entry
	// Replicas are the control plane's addresses, as last heard.
	Replicas []string
}

// Encode returns the content of a checkpoint file.
func (c *Checkpoint) Encode() []byte {
	content := binary.BigEndian.AppendUint32([]byte(magic), formatVersion)
	add := func(m proto.Message) {
		encoded := state.Marshal(m)
		content = append(binary.AppendUvarint(content, uint64(len(encoded))), encoded...)
	}
	add(&pb.Hello{Node: c.Node})
	for _, level := range state.Levels {
		var changes []*pb.Change
		flush := func() {
			for patch := range state.Patches(level, changes) {
				add(&pb.WatchResponse{Patches: []*pb.Patch{state.Compress(patch)}})
			}
			changes = changes[:0]
		}
		for name, entry := range c.View[level].All() {
			if changes = append(changes, state.Diff(name, nil, entry)); len(changes) == changesAtOnce {
				flush()
			}
		}
		flush()
		add(&pb.WatchResponse{Patches: []*pb.Patch{{Layer: level.Proto(), Digest: c.View[level].Digest().Bytes()}}})
	}
	add(&pb.WatchResponse{Commit: &pb.Commit{Versions: c.Versions.Proto()}, Replicas: c.Replicas})
	if c.LastNode != nil {
		add(&pb.Change{Header: []byte(c.LastNode.Header())})
	}
	sum := sha256.Sum256(content)
	return append(content, sum[:]...)
}

// Decode reads the content of a checkpoint file, whole or not at all.
func Decode(content []byte) (*Checkpoint, error) {
	const headerLength = len(magic) + 4
	if len(content) < headerLength || string(content[:len(magic)]) != magic {
		return nil, errors.New("it is not a checkpoint")
	}
	if version := binary.BigEndian.Uint32(content[len(magic):]); version != formatVersion {
		return nil, fmt.Errorf("it has format %d, and this release reads format %d", version, formatVersion)
	}
	end := len(content) - sha256.Size
	if end < headerLength || sha256.Sum256(content[:end]) != [sha256.Size]byte(content[end:]) {
		return nil, errors.New("its checksum is wrong: it is torn or corrupt")
	}
	return decodeMessages(content[headerLength:end])
}

func decodeMessages(body []byte) (*Checkpoint, error) {
	reader, options := bufio.NewReader(bytes.NewReader(body)), protodelim.UnmarshalOptions{MaxSize: int64(len(body))}
	var hello pb.Hello
	if err := options.UnmarshalFrom(reader, &hello); err != nil {
		return nil, fmt.Errorf("reading its node: %w", err)
	}
	c := &Checkpoint{Node: hello.GetNode(), View: &state.View{}}
	for update := c.View.Begin(); ; {
		var message pb.WatchResponse
		if err := options.UnmarshalFrom(reader, &message); errors.Is(err, io.EOF) {
			return nil, errors.New("it ends before its view does")
		} else if err != nil {
			return nil, fmt.Errorf("reading its view: %w", err)
		}
		for _, patch := range message.GetPatches() {
			if err := update.Add(patch); err != nil {
				return nil, err
			}
		}
		if commit := message.GetCommit(); commit != nil {
			c.Versions, c.Replicas = state.VersionsFromProto(commit.GetVersions()), message.GetReplicas()
			var last pb.Change
			if err := options.UnmarshalFrom(reader, &last); err != nil && !errors.Is(err, io.EOF) {
				return nil, fmt.Errorf("reading its last Node: %w", err)
			}
			c.LastNode = state.NewEntry(state.Unnamed, state.Record(last.GetHeader()), nil)
			return c, update.Commit(nil)
		}
	}
}
