package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// stopGrace is how long a process has to end after SIGTERM.
const stopGrace = time.Minute

// Command prepares a program to run on the host, with the host's choice of
// iptables first on its PATH and an xtables lock of the host's own.
func (h *Host) Command(program string, args ...string) *exec.Cmd {
	path := os.Getenv("PATH")
	if iptables := h.IPTables(); iptables != nil {
		path = iptables.Dir + ":" + path
		if chosen, err := exec.LookPath(filepath.Join(iptables.Dir, program)); err == nil {
			program = chosen
		}
	}
	cmd := exec.Command(program, args...)
	cmd.Env = slices.Concat(os.Environ(), h.Env, []string{"PATH=" + path, "XTABLES_LOCKFILE=" + filepath.Join(h.Dir, "xtables.lock")})
	return cmd
}

// Run runs a program on the host to its end, and returns its standard output.
func (h *Host) Run(program string, args ...string) (string, error) {
	return h.Net.Output(h.Command(program, args...))
}

// Process is a program that runs on a host, and can be started again. Its
// methods signal only its own process group.
type Process struct {
	Name string
	Host *Host

	template *exec.Cmd
	logPath  string

	mu  sync.Mutex
	run *run
}

// run is one life of a process.
type run struct {
	pid   int
	ended chan struct{}
	err   error // set before ended is closed
}

// Start runs a command from [Host.Command] in the background, keeping its
// output. It is killed when the host is removed.
func (h *Host) Start(cmd *exec.Cmd) (*Process, error) {
	name := filepath.Base(cmd.Path)
	log, err := os.CreateTemp(h.Dir, name+"-*.log")
	if err != nil {
		return nil, err
	}
	log.Close()
	p := &Process{Name: name, Host: h, template: cmd, logPath: log.Name()}
	if err := p.start(); err != nil {
		return nil, err
	}
	h.onRemove(p.Kill)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.processes = append(h.processes, p)
	return p, nil
}

// Processes returns all that were started on the host, running or not.
func (h *Host) Processes() []*Process {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.processes)
}

func (p *Process) start() error {
	log, err := os.OpenFile(p.logPath, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	defer log.Close()
	var attributes syscall.SysProcAttr
	if p.template.SysProcAttr != nil {
		attributes = *p.template.SysProcAttr
	}
	attributes.Setpgid = true
	cmd := &exec.Cmd{
		Path: p.template.Path, Err: p.template.Err, Args: p.template.Args, Env: p.template.Env, Dir: p.template.Dir,
		Stdout: log, Stderr: log, SysProcAttr: &attributes,
	}
	if err := p.Host.Net.Start(cmd); err != nil {
		return fmt.Errorf("starting %s: %w", p, err)
	}
	r := &run{pid: cmd.Process.Pid, ended: make(chan struct{})}
	go func() {
		r.err = cmd.Wait()
		_ = unix.Kill(-r.pid, unix.SIGKILL) // as in a container, its children end with it
		close(r.ended)
	}()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.run = r
	return nil
}

func (p *Process) current() *run {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.run
}

func (p *Process) String() string { return p.Name + " on " + p.Host.Name }

// PID returns the id of the latest run, which means something only inside the sandbox.
func (p *Process) PID() int { return p.current().pid }

// Running reports whether the process has yet to end. A frozen one is running.
func (p *Process) Running() bool {
	select {
	case <-p.current().ended:
		return false
	default:
		return true
	}
}

// Wait waits for the process to end, and returns an error unless its status was 0.
func (p *Process) Wait(ctx context.Context) error {
	r := p.current()
	select {
	case <-r.ended:
		if r.err != nil {
			return fmt.Errorf("%s: %w", p, r.err)
		}
		return nil
	case <-ctx.Done():
		return fmt.Errorf("waiting for %s to end: %w", p, ctx.Err())
	}
}

// Stop sends SIGTERM, and then is [Process.Wait]. After a minute it kills.
func (p *Process) Stop() error {
	if p.Running() {
		_ = unix.Kill(p.PID(), unix.SIGTERM) // fails only if it has just ended
		_ = p.Thaw()
	}
	ctx, cancel := context.WithTimeout(context.Background(), stopGrace)
	defer cancel()
	return errors.Join(p.Wait(ctx), p.Kill())
}

// Kill ends the process and its children at once, unless it has ended already.
func (p *Process) Kill() error {
	if !p.Running() {
		return nil
	}
	r := p.current()
	if err := unix.Kill(-r.pid, unix.SIGKILL); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("killing %s: %w", p, err)
	}
	<-r.ended
	return nil
}

// Restart kills the process if it runs, and starts it with the same arguments.
func (p *Process) Restart() error {
	if err := p.Kill(); err != nil {
		return err
	}
	return p.start()
}

// Freeze halts the process and its children, leaving their sockets open. It
// returns once the process has halted.
func (p *Process) Freeze() error {
	if !p.Running() {
		return fmt.Errorf("%s is not running", p)
	}
	// The process goes first: it cannot halt while it waits for a halted child's exec.
	if err := unix.Kill(p.PID(), unix.SIGSTOP); err != nil {
		return os.NewSyscallError("kill", err)
	}
	for {
		if err := unix.Waitid(unix.P_PID, p.PID(), new(unix.Siginfo), unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil); err == nil {
			return p.signal(unix.SIGSTOP)
		} else if !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("waitid", err)
		}
	}
}

// Thaw undoes Freeze.
func (p *Process) Thaw() error { return p.signal(unix.SIGCONT) }

func (p *Process) signal(s unix.Signal) error {
	if !p.Running() {
		return fmt.Errorf("%s is not running", p)
	}
	return os.NewSyscallError("kill", unix.Kill(-p.PID(), s))
}

// Log returns what every run has written to standard output and error.
func (p *Process) Log() string {
	log, err := os.ReadFile(p.logPath)
	if err != nil {
		return err.Error()
	}
	return string(log)
}

// LogTail returns the last lines of the log.
func (p *Process) LogTail(lines int) string {
	all := strings.Split(strings.TrimRight(p.Log(), "\n"), "\n")
	return strings.Join(all[max(0, len(all)-lines):], "\n")
}

// Await polls ready until it returns nil. It gives up when ctx or the process
// ends, and then quotes the end of the log.
func (p *Process) Await(ctx context.Context, ready func() error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() { cancel(errors.Join(errors.New("it has ended"), p.Wait(ctx))) }()
	if err := Poll(ctx, ready); err != nil {
		return fmt.Errorf("waiting for %s: %w; its log ends:\n%s", p, err, p.LogTail(20))
	}
	return nil
}
