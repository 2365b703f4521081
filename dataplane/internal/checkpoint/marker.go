package checkpoint

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"os"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Marker identifies the newest view that may have reached the kernel.
type Marker struct {
	Versions state.Versions
	Digests  state.Digests
	Mode     string
}

type bootID [36]byte

// markerContent has a fixed size, so that it can be overwritten on a full disk. A CRC-32 follows it.
type markerContent struct {
	Boot     bootID
	Versions state.Versions
	Digests  [len(state.Levels)][16]byte
	Mode     [16]byte
}

var markerSize = binary.Size(markerContent{}) + crc32.Size

func (m Marker) encode(boot bootID) []byte {
	content := markerContent{Boot: boot, Versions: m.Versions}
	copy(content.Mode[:], m.Mode)
	for level, digest := range m.Digests {
		content.Digests[level] = [16]byte(digest.Bytes())
	}
	encoded, _ := binary.Append(nil, binary.BigEndian, &content) // fails only for types of no fixed size
	return binary.BigEndian.AppendUint32(encoded, crc32.ChecksumIEEE(encoded))
}

// decodeMarker returns nil unless the marker is whole and was written during the given boot.
func decodeMarker(encoded []byte, boot bootID) *Marker {
	var content markerContent
	n, err := binary.Decode(encoded, binary.BigEndian, &content)
	if err != nil || len(encoded) != markerSize || content.Boot != boot || binary.BigEndian.Uint32(encoded[n:]) != crc32.ChecksumIEEE(encoded[:n]) {
		return nil
	}
	marker := &Marker{Versions: content.Versions, Mode: string(bytes.TrimRight(content.Mode[:], "\x00"))}
	for level, digest := range content.Digests {
		marker.Digests[level], _ = state.ParseDigest(digest[:])
	}
	return marker
}

// SetMarker overwrites the marker. After one failure there is no marker for the rest of the run.
func (s *Store) SetMarker(marker Marker) error {
	if s.marker == nil {
		return nil
	}
	_, err := s.marker.WriteAt(marker.encode(s.boot), 0)
	if err != nil {
		// An old marker would vouch for an old checkpoint.
		_ = os.Remove(s.marker.Name())
		_ = s.Close()
	}
	return err
}

// Marker returns what was last set since the machine booted. It returns nil if
// nothing was, or if the file cannot be kept current and so cannot be believed.
func (s *Store) Marker() *Marker {
	if s.marker == nil {
		return nil
	}
	encoded := make([]byte, markerSize)
	n, _ := s.marker.ReadAt(encoded, 0)
	return decodeMarker(encoded[:n], s.boot)
}
