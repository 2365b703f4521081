package documents

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"
)

// ErrNotRegular refuses a pipe, a device, a socket or a folder. Reading one may never end.
var ErrNotRegular = errors.New("it is not a regular file")

// Open opens a regular file, or a link to one.
func Open(path string) (*os.File, error) { return open(path, 0) }

func open(path string, also fs.FileMode) (*os.File, error) {
	check := func(info fs.FileInfo, err error) error {
		if err == nil && info.Mode().Type()&^also != 0 {
			return ErrNotRegular
		}
		return err
	}
	// Merely opening a device can have an effect, so the path is checked first.
	if err := check(os.Stat(path)); err != nil {
		return nil, err
	}
	// Without O_NONBLOCK, opening a pipe waits for a writer.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if err := check(file.Stat()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// ReadAll returns a file's content, unless that is larger than the limit.
func ReadAll(file *os.File, limit MiB) ([]byte, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	tooLarge := fmt.Errorf("it is larger than the limit of %s", limit)
	if info.Size() > limit.bytes() {
		return nil, tooLarge
	}
	// A pipe has no size, and a file can grow.
	content := bytes.NewBuffer(make([]byte, 0, info.Size()+bytes.MinRead))
	if size, err := content.ReadFrom(io.LimitReader(file, limit.bytes()+1)); err != nil {
		return nil, err
	} else if size > limit.bytes() {
		return nil, tooLarge
	}
	return content.Bytes(), nil
}
