package host

import (
	"bufio"
	"context"
	"os"
	"os/exec"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Module is a part of the kernel. Using one makes the kernel load it, so a shadow agent looks first.
type Module struct {
	Name string
	// Symbol is one of its functions. Nothing else shows a module that is built in.
	Symbol string
}

// The modules behind the netlink calls that only read.
var (
	NFTables = Module{"nf_tables", "nft_do_chain"}
	IPSet    = Module{"ip_set", "ip_set_test"}
)

// NotLoaded returns those of the modules that are neither loaded nor built in.
func NotLoaded(modules ...Module) []Module {
	absent := slices.DeleteFunc(slices.Clone(modules), func(m Module) bool {
		_, err := os.Stat("/sys/module/" + m.Name)
		return err == nil
	})
	symbols, err := os.Open("/proc/kallsyms")
	if err != nil {
		return absent
	}
	defer symbols.Close()
	for lines := bufio.NewScanner(symbols); len(absent) > 0 && lines.Scan(); {
		line, _, _ := strings.Cut(lines.Text(), "\t")
		symbol := line[strings.LastIndexByte(line, ' ')+1:]
		absent = slices.DeleteFunc(absent, func(m Module) bool { return m.Symbol == symbol })
	}
	return absent
}

// Unavailable returns those of the modules that the kernel neither has nor could load. It loads none.
func Unavailable(ctx context.Context, modules ...Module) []Module {
	return slices.DeleteFunc(NotLoaded(modules...), func(m Module) bool {
		return exec.CommandContext(ctx, "modprobe", "--dry-run", "--quiet", m.Name).Run() == nil
	})
}

// KernelRelease returns what uname -r prints.
func KernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // it fails only for a bad pointer
	return unix.ByteSliceToString(name.Release[:])
}
