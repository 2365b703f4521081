package netns

import (
	"bytes"
	"fmt"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
)

// forker returns the queue of the one thread that starts every child. The
// kernel sends the parent-death signal when the forking thread ends, not the
// process, so that thread is pinned for good.
var forker = sync.OnceValue(func() chan<- func() {
	queue := make(chan func())
	go func() {
		runtime.LockOSThread()
		for fork := range queue {
			fork()
		}
	}()
	return queue
})

// Start starts cmd inside the namespace. The child is killed when this process
// ends, however it ends.
func (ns *Namespace) Start(cmd *exec.Cmd) error {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	started := make(chan error)
	forker() <- func() { started <- ns.Do(cmd.Start) }
	return <-started
}

// Output runs cmd inside the namespace and returns its standard output. An
// error names the command and quotes its standard error.
func (ns *Namespace) Output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := ns.Start(cmd)
	if err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		err = fmt.Errorf("running %s: %w: %s", cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout.String(), err
}

// Run is [Namespace.Output] for a program on PATH.
func (ns *Namespace) Run(program string, args ...string) (string, error) {
	return ns.Output(exec.Command(program, args...))
}
