package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	checkpointName = "checkpoint"
	markerName     = "newest"
	// setAsideName keeps the last file that could not be used, so that an operator can find out why.
	setAsideName = "checkpoint.unusable"
)

// Store is one agent's state folder.
type Store struct {
	dir    string
	node   string
	boot   bootID
	marker *os.File // nil if it cannot be written
}

// Open returns the store in a folder, which it makes if it can.
func Open(dir, node string) *Store {
	_ = os.MkdirAll(dir, 0o700)
	s := &Store{dir: dir, node: node}
	s.marker, _ = os.OpenFile(filepath.Join(dir, markerName), os.O_RDWR|os.O_CREATE, 0o600)
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	copy(s.boot[:], id)
	return s
}

// Load returns the checkpoint, or nil if there is none. One that cannot be used
// is moved aside, and the error says why.
func (s *Store) Load() (*Checkpoint, error) {
	path := filepath.Join(s.dir, checkpointName)
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	c, err := Decode(content)
	if err == nil && c.Node != s.node {
		err = fmt.Errorf("it is that of node %q", c.Node)
	}
	if err == nil {
		return c, nil
	}
	if moveErr := os.Rename(path, filepath.Join(s.dir, setAsideName)); moveErr != nil {
		return nil, fmt.Errorf("%s is ignored: %w", path, err)
	}
	return nil, fmt.Errorf("%s is set aside as %s: %w", path, setAsideName, err)
}

// Save replaces the checkpoint, so that a crash leaves the old one or the new,
// and returns its size.
func (s *Store) Save(c *Checkpoint) (size int, err error) {
	path := filepath.Join(s.dir, checkpointName)
	content, draft := c.Encode(), path+".new"
	if err := errors.Join(os.MkdirAll(s.dir, 0o700), writeSynced(draft, content)); err != nil {
		_ = os.Remove(draft)
		return 0, err
	}
	if err := os.Rename(draft, path); err != nil {
		return 0, err
	}
	dir, err := os.Open(s.dir)
	if err != nil {
		return 0, err
	}
	return len(content), errors.Join(dir.Sync(), dir.Close())
}

func writeSynced(path string, content []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Sync(), file.Close())
}

func (s *Store) Close() (err error) {
	if s.marker != nil {
		err, s.marker = s.marker.Close(), nil
	}
	return err
}

// Remove deletes what a store keeps in a folder.
func Remove(dir string) (err error) {
	for _, name := range []string{checkpointName, checkpointName + ".new", setAsideName, markerName} {
		if e := os.Remove(filepath.Join(dir, name)); !errors.Is(e, fs.ErrNotExist) {
			err = errors.Join(err, e)
		}
	}
	return err
}
