package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// pipe returns the path that a shell gives for <(command), and the command's end of it.
func pipe(t *testing.T) (string, *os.File) {
	r, w, err := os.Pipe()
	must(t, err)
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	return fmt.Sprint("/dev/fd/", r.Fd()), w
}

func feed(t *testing.T, content string) string {
	path, w := pipe(t)
	go func() {
		_, _ = w.WriteString(content)
		_ = w.Close()
	}()
	return path
}

func TestTheFileMayBeAPipe(t *testing.T) {
	if mode := mustResolve(t, "--config="+feed(t, head+"mode: nftables"), "").agent.Mode; mode != dataplane.NFTables {
		t.Errorf("the mode is %s", mode)
	}

	// The writer of a named pipe may come after its reader.
	named := filepath.Join(t.TempDir(), "pipe")
	must(t, unix.Mkfifo(named, 0o600))
	time.AfterFunc(100*time.Millisecond, func() { _ = os.WriteFile(named, []byte(head+"mode: ipvs"), 0) })
	if mode := mustResolve(t, "--config="+named, "").agent.Mode; mode != dataplane.IPVS {
		t.Errorf("with a late writer the mode is %s", mode)
	}

	unfinished, _ := pipe(t)
	for _, path := range []string{unfinished, named} {
		o := newOptions()
		o.configFile = path
		ctx, cancel := context.WithCancel(t.Context())
		go cancel()
		if err := run(ctx, o); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("a signal while %s is read gives %v", path, err)
		}
	}
}

func TestAFileThatWouldNeverEndIsRefused(t *testing.T) {
	large := head + strings.Repeat("#\n", 1<<20)
	for _, c := range []struct{ line, file, want string }{
		{"--config=" + feed(t, ""), "", "nothing was written"},
		{"--config=" + os.DevNull, "", "not a regular file"},
		{"--config=" + feed(t, large), "", "limit of 1 MiB"},
		{"", large, "limit of 1 MiB"},
		{"", head + "a: &a " + strings.Repeat("x", 200_000) + "\nb: [" + strings.Repeat("*a,", 20_000) + "]", "limit of 16 MiB"},
		{"", head + "mode: " + strings.Repeat(`{"a":`, 9000) + "1" + strings.Repeat("}", 9000), "limit of 200 levels"},
	} {
		if _, err := resolve(t, c.line, c.file); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q with the file %.100q gives %.200v, want an error with %q", c.line, c.file, err, c.want)
		}
	}
}

func TestALinkIsFollowedPastAPipeToItsNextFile(t *testing.T) {
	dir, o := t.TempDir(), newOptions()
	o.configFile, o.agent.Node = filepath.Join(dir, "config.conf"), "node"
	must(t, os.WriteFile(filepath.Join(dir, "old"), []byte(head), 0o600))
	must(t, os.WriteFile(filepath.Join(dir, "new"), []byte(head+"mode: ipvs"), 0o600))
	must(t, unix.Mkfifo(filepath.Join(dir, "pipe"), 0o600))
	point := func(target string) error {
		return errors.Join(os.Symlink(target, o.configFile+".next"), os.Rename(o.configFile+".next", o.configFile))
	}
	must(t, point("old"))
	file := o.readFileOrPipe(t.Context())
	s, err := o.resolve(file)
	must(t, err)

	// The link moves on only once the pipe has been complained of.
	must(t, point("pipe"))
	log := zaptest.NewLogger(t).WithOptions(zap.Hooks(func(zapcore.Entry) error { return point("new") }))
	if err := o.awaitNewFile(t.Context(), file, s, log); !errors.Is(err, errFileChanged) {
		t.Errorf("got %v", err)
	}
}
