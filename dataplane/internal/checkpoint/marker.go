package checkpoint

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Marker identifies the newest view that may have reached the kernel.
type Marker struct {
	Versions state.Versions
	Digests  state.Digests
	Mode     string
	// Void says that newer views may have reached the kernel, so that only Mode is known.
	Void bool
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

// SetMarker overwrites the marker.
func (s *Store) SetMarker(marker Marker) error {
	path := filepath.Join(s.dir, markerName)
	return s.markerIO.do(markerTimeout, func() error {
		_ = os.MkdirAll(s.dir, 0o700)
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
		if err == nil {
			_, err = file.Write(marker.encode(s.boot))
			err = errors.Join(err, file.Close())
		}
		if err != nil {
			// Agents of the first release know of no other way to make a marker void.
			_ = os.Remove(path)
		}
		return err
	})
}

// Marker returns what was last set since the machine booted, or nil. A marker
// that cannot be overwritten is void.
func (s *Store) Marker() *Marker {
	path := filepath.Join(s.dir, markerName)
	var marker *Marker
	if err := s.checkpointIO.do(diskTimeout, func() error {
		encoded, err := os.ReadFile(path)
		if marker = decodeMarker(encoded, s.boot); marker != nil {
			marker.Void = unix.Access(path, unix.W_OK) != nil
		}
		return err
	}); err != nil {
		return nil
	}
	return marker
}
