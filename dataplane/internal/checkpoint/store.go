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

// Store is one agent's state folder. None of its methods waits long for the disk.
type Store struct {
	dir  string
	node string
	boot bootID
	// A marker must not wait for a checkpoint that is being synced.
	markerIO, checkpointIO diskIO
}

// NewStore returns the store in a folder, which the first write makes.
func NewStore(dir, node string) *Store {
	s := &Store{dir: dir, node: node}
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	copy(s.boot[:], id)
	return s
}

// Load returns the checkpoint, or nil if there is none. One that cannot be used
// is moved aside, and the error says why.
func (s *Store) Load() (*Checkpoint, error) {
	path := filepath.Join(s.dir, checkpointName)
	var content []byte
	err := s.checkpointIO.do(diskTimeout, func() (err error) {
		content, err = os.ReadFile(path)
		return err
	})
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
	setAside := func() error { return os.Rename(path, filepath.Join(s.dir, setAsideName)) }
	if moveErr := s.checkpointIO.do(diskTimeout, setAside); moveErr != nil {
		return nil, fmt.Errorf("%s is ignored: %w", path, err)
	}
	return nil, fmt.Errorf("%s is set aside as %s: %w", path, setAsideName, err)
}

// Save replaces the checkpoint, so that a crash leaves the old one or the new,
// and returns its size.
func (s *Store) Save(c *Checkpoint) (size int, err error) {
	content := c.Encode()
	return len(content), s.checkpointIO.do(diskTimeout, func() error { return s.replace(content) })
}

func (s *Store) replace(content []byte) error {
	path := filepath.Join(s.dir, checkpointName)
	draft := path + ".new"
	if err := errors.Join(os.MkdirAll(s.dir, 0o700), writeSynced(draft, content)); err != nil {
		_ = os.Remove(draft)
		return err
	}
	if err := os.Rename(draft, path); err != nil {
		return err
	}
	dir, err := os.Open(s.dir)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

func writeSynced(path string, content []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Sync(), file.Close())
}

// Remove deletes what a Keeper keeps in a folder and in the kernel.
func Remove(dir string) error {
	if err := new(diskIO).do(diskTimeout, func() error { return removeFiles(dir) }); err != nil {
		// The notice stays for as long as the marker may.
		return fmt.Errorf("emptying %s: %w", dir, err)
	}
	return LoopbackAlias{}.Post("")
}

func removeFiles(dir string) (err error) {
	for _, name := range []string{checkpointName, checkpointName + ".new", setAsideName, markerName} {
		if e := os.Remove(filepath.Join(dir, name)); !errors.Is(e, fs.ErrNotExist) {
			err = errors.Join(err, e)
		}
	}
	return err
}
