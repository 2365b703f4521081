//go:build integration

package faults

import (
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestAStateFolderThatWasReadOnlyDoesNotTakeTheNodeBack(t *testing.T) {
	s := newStage(t, options.Source)
	s.mountStateFolder()
	remount := func(flags uintptr) { s.must(unix.Mount("", proxy.StateDir(s.node), "", unix.MS_REMOUNT|flags, "")) }
	loopback := func() string {
		shown, err := s.node.Run("ip", "link", "show", "lo")
		s.must(err)
		return shown
	}
	before, replica := loopback(), s.startReplicas(1, direct)[0]
	s.startAgent()
	s.must(s.agent.Stop())
	remount(unix.MS_RDONLY)
	s.must(s.agent.Restart())
	s.backWeb(s.b)
	s.expectWeb(s.b)
	s.must(s.agent.Stop())
	remount(0)
	s.expectAloneToKeepB()

	// Once the folder has caught up, the agent trusts it again.
	s.revive(replica)
	s.backWeb(s.a)
	s.expectWeb(s.a)
	s.must(s.agent.Stop())
	if after := loopback(); after != before {
		t.Errorf("lo was\n%sand is now\n%s", before, after)
	}
	s.killReplicas()
	all := damagesOfMode(t)
	all[len(all)-1].do(s)
	s.must(s.agent.Restart())
	s.expectWeb(s.a)
}

// expectAloneToKeepB starts the agent with no replica, and a checkpoint that leads to a.
func (s *stage) expectAloneToKeepB() {
	s.t.Helper()
	s.killReplicas()
	traffic := s.startTraffic()
	s.must(s.agent.Restart())
	s.expectHealthy()
	s.expectUnbroken(traffic, s.b)
}

func TestADiskThatHangsStopsNeitherChangesNorRepairs(t *testing.T) {
	s := newStage(t, options.Source)
	s.startReplicas(1, direct)
	s.startAgent()
	s.must(s.agent.Stop())
	release := s.hangWrites(s.stateFile("newest"))
	// Opening a FIFO waits for its other end.
	s.must(unix.Mkfifo(s.stateFile("checkpoint.new"), 0o600))
	s.must(s.agent.Restart())
	// Until this has run, the agent cannot be killed.
	defer release()
	s.backWeb(s.b)
	s.expectWeb(s.b)
	s.flushEverything()
	s.expectWeb(s.b)
	s.expectHealthy()

	release()
	s.must(s.agent.Stop())
	s.must(os.Remove(s.stateFile("checkpoint.new")))
	s.expectAloneToKeepB()
}

func TestADiskThatHangsDoesNotKeepTheAgentFromStarting(t *testing.T) {
	s := newStage(t, options.Source)
	s.must(os.MkdirAll(proxy.StateDir(s.node), 0o700))
	s.must(unix.Mkfifo(s.stateFile("checkpoint"), 0o600))
	s.startReplicas(1, direct)
	s.startAgent()
	s.expectHealthy()
	if log := s.agent.Log(); !strings.Contains(log, "disk does not answer") {
		t.Errorf("the log does not name the cause:\n%s", log)
	}
}

// hangWrites covers a file with an empty one, whose FUSE server stops answering
// at the first write. release fails that write, and uncovers the file.
func (s *stage) hangWrites(path string) (release func()) {
	s.t.Helper()
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	s.must(err)
	s.must(unix.Mount("hang", path, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=%o,user_id=0,group_id=0", device, unix.S_IFREG)))
	go serveUntilWrite(device)
	return sync.OnceFunc(func() {
		s.must(unix.Close(device))
		s.must(unix.Unmount(path, unix.MNT_DETACH))
	})
}

// serveUntilWrite speaks the least of linux/fuse.h that opens and reads an empty file.
func serveUntilWrite(device int) {
	const opOpen, opRead, opWrite, opInit = 14, 15, 16, 26
	order, request := binary.NativeEndian, make([]byte, 1<<17)
	for {
		if _, err := unix.Read(device, request); err != nil {
			return
		}
		var body []byte
		var errno int32
		switch order.Uint32(request[4:]) {
		case opInit:
			// This is version 7.22, whose other four words may be zero.
			body = append(order.AppendUint32(order.AppendUint32(nil, 7), 22), make([]byte, 16)...)
		case opOpen:
			const directIO = 1
			body = make([]byte, 16)
			order.PutUint32(body[8:], directIO)
		case opRead:
		case opWrite:
			return
		default:
			errno = -int32(unix.ENOSYS)
		}
		header := order.AppendUint32(order.AppendUint32(nil, uint32(16+len(body))), uint32(errno))
		_, _ = unix.Write(device, append(append(header, request[8:16]...), body...))
	}
}
