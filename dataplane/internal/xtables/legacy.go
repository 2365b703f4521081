package xtables

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// The socket options that read a legacy table, in both families. The argument
// of each starts with the table's name.
const (
	getInfo    = 64 // IPT_SO_GET_INFO
	getEntries = 65 // IPT_SO_GET_ENTRIES
	nameSize   = 32
)

// legacyTables returns the tables that exist. Asking for another would create it.
func legacyTables(family state.Family) ([]string, error) {
	names, err := os.ReadFile([...]string{state.IPv4: "/proc/thread-self/net/ip_tables_names", state.IPv6: "/proc/thread-self/net/ip6_tables_names"}[family])
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	return strings.Fields(string(names)), err
}

// legacySize returns the number of entries in a legacy table, and their size in bytes.
func legacySize(family state.Family, table Table) (entries, size int, _ error) {
	const counts = nameSize + 11*4 // in struct ipt_getinfo they follow the hooks
	info := make([]byte, counts+8)
	if err := readLegacy(family, table, getInfo, info); err != nil {
		return 0, 0, err
	}
	return int(binary.NativeEndian.Uint32(info[counts:])), int(binary.NativeEndian.Uint32(info[counts+4:])), nil
}

// legacyEntries returns a table as the kernel holds it, or nothing if it does not exist.
func legacyEntries(family state.Family, table Table) ([]byte, error) {
	if tables, err := legacyTables(family); !slices.Contains(tables, string(table)) {
		return nil, err
	}
	_, size, err := legacySize(family, table)
	if err != nil {
		return nil, err
	}
	const headerSize = nameSize + 8 // struct ipt_get_entries
	reply := make([]byte, headerSize+size)
	binary.NativeEndian.PutUint32(reply[nameSize:], uint32(size))
	if err := readLegacy(family, table, getEntries, reply); err != nil {
		return nil, err
	}
	return reply[headerSize:], nil
}

func hasLegacyChain(family state.Family, chain Chain) (bool, error) {
	entries, err := legacyEntries(family, chain.Table)
	// A chain begins with an entry whose target is ERROR, and whose data is the chain's name.
	var target [30]byte
	copy(target[:], "ERROR")
	return bytes.Contains(entries, append(target[:], chain.Name+"\x00"...)), err
}

func readLegacy(family state.Family, table Table, option uintptr, argument []byte) error {
	domain, level := unix.AF_INET, unix.SOL_IP
	if family == state.IPv6 {
		domain, level = unix.AF_INET6, unix.SOL_IPV6
	}
	fd, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("opening a socket: %w", err)
	}
	defer unix.Close(fd)
	copy(argument[:nameSize], table)
	length := uint32(len(argument))
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), option,
		uintptr(unsafe.Pointer(&argument[0])), uintptr(unsafe.Pointer(&length)), 0); errno != 0 {
		return fmt.Errorf("reading the %s table: %w", table, errno)
	}
	return nil
}
