package documents

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"
)

// IsPipe reports whether a path leads to a pipe, such as the shell's <(command).
func IsPipe(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().Type() == fs.ModeNamedPipe
}

// ReadPipe waits for a pipe's writer, and returns all that it writes. The writer
// may never come or never finish, so the wait ends with ctx.
func ReadPipe(ctx context.Context, path string, limit MiB) ([]byte, error) {
	pipe, err := open(path, fs.ModeNamedPipe)
	if err != nil {
		return nil, err
	}
	defer pipe.Close()
	defer context.AfterFunc(ctx, func() { _ = pipe.SetReadDeadline(time.Now()) })()
	if err := awaitWriter(pipe); err != nil {
		return nil, err
	}
	content, err := ReadAll(pipe, limit)
	if err == nil && len(content) == 0 {
		err = errors.New("it is a pipe to which nothing was written")
	}
	return content, err
}
