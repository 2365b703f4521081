//go:build unix

package documents

import (
	"os"

	"golang.org/x/sys/unix"
)

// awaitWriter is needed because a named pipe reads as empty until its first writer opens it.
func awaitWriter(pipe *os.File) error {
	raw, err := pipe.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Read(func(fd uintptr) bool {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return ready != 0
	})
}
