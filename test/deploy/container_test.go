//go:build integration

package deploy

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

// asContainer, as the first argument, has the test binary turn into a container.
const asContainer = "container"

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == asContainer {
		var c container
		err := json.Unmarshal([]byte(os.Args[2]), &c)
		if err == nil {
			err = c.become()
		}
		fmt.Fprintln(os.Stderr, "starting the container:", err)
		os.Exit(1)
	}
	netns.Main(m)
}

// container is a process as a container runtime would confine it. Its image is
// the machine's /usr, so it has no resolver, no home and no /tmp.
type container struct {
	Root      string // an empty folder
	Args, Env []string
	Mounts    []mount

	User, Group                        int
	Privileged, ReadOnly, NoEscalation bool
	Capabilities                       []int
}

type mount struct {
	From, To string
	ReadOnly bool
}

// become returns only an error. The process must have a mount namespace of its own.
func (c container) become() error {
	runtime.LockOSThread() // capabilities belong to a thread
	if err := c.furnish(); err != nil {
		return err
	}
	if err := errors.Join(unix.Chroot(c.Root), unix.Chdir("/"), c.confine()); err != nil {
		return err
	}
	const path = "/usr/local/bin:/usr/sbin:/usr/bin"
	if err := os.Setenv("PATH", path); err != nil {
		return err
	}
	program, err := exec.LookPath(c.Args[0])
	if err != nil {
		return err
	}
	return unix.Exec(program, c.Args, append(c.Env, "PATH="+path))
}

func (c container) furnish() error {
	inside := func(path string) string { return filepath.Join(c.Root, path) }
	if err := unix.Mount("tmpfs", c.Root, "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	errs := []error{os.MkdirAll(inside("lib/modules"), 0o755), os.Mkdir(inside("proc"), 0o755), os.MkdirAll(inside("var"), 0o755),
		os.Mkdir(inside("run"), 0o755), os.Symlink("../run", inside("var/run")), os.Symlink("usr/lib64", inside("lib64")),
		unix.Mount("proc", inside("proc"), "proc", 0, ""),
	}
	libraries, _ := filepath.Glob("/usr/lib/*")
	for _, library := range slices.DeleteFunc(libraries, func(path string) bool { return path == "/usr/lib/modules" }) {
		errs = append(errs, os.Symlink(library, inside("lib/"+filepath.Base(library))))
	}
	mounts := []mount{{"/usr", "/usr", true}, {"/etc/alternatives", "/etc/alternatives", true}, {"/dev/null", "/dev/null", false}}
	if !c.Privileged {
		mounts = append(mounts, mount{inside("proc/sys"), "/proc/sys", true})
	}
	for _, m := range append(mounts, c.Mounts...) {
		if err := bind(m.From, inside(m.To), m.ReadOnly); err != nil {
			errs = append(errs, fmt.Errorf("mounting %s: %w", m.To, err))
		}
	}
	if c.ReadOnly {
		errs = append(errs, makeReadOnly(c.Root))
	}
	return errors.Join(errs...)
}

func bind(from, to string, readOnly bool) error {
	info, err := os.Stat(from)
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = os.MkdirAll(to, 0o755)
	} else {
		err = errors.Join(os.MkdirAll(filepath.Dir(to), 0o755), os.WriteFile(to, nil, 0o644))
	}
	if err == nil {
		err = unix.Mount(from, to, "", unix.MS_BIND|unix.MS_REC, "")
	}
	if err == nil && readOnly {
		err = makeReadOnly(to)
	}
	return err
}

func makeReadOnly(path string) error {
	return unix.MountSetattr(unix.AT_FDCWD, path, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
}

// confine leaves in the bounding set only what the next program may have.
func (c container) confine() error {
	var errs []error
	for capability := 0; capability <= unix.CAP_LAST_CAP && !c.Privileged; capability++ {
		if !slices.Contains(c.Capabilities, capability) {
			errs = append(errs, unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(capability), 0, 0, 0))
		}
	}
	if c.NoEscalation {
		errs = append(errs, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	}
	return errors.Join(append(errs, syscall.Setgroups(nil), syscall.Setgid(c.Group), syscall.Setuid(c.User))...)
}
