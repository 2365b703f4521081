// Package host reads and sets what belongs to the machine rather than to a
// Service: sysctls and addresses. It writes no packet rules.
package host

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// Sysctl is a numeric kernel setting, named by its path under /proc/sys.
type Sysctl string

func (s Sysctl) path() string { return "/proc/sys/" + string(s) }

func (s Sysctl) String() string { return strings.ReplaceAll(string(s), "/", ".") }

func (s Sysctl) Get() (int, error) {
	text, err := os.ReadFile(s.path())
	if err != nil {
		return 0, fmt.Errorf("reading sysctl %s: %w", s, err)
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

// Set writes the value only if it differs, so that an agent without the right
// to write can follow one that ran with --init-only.
func (s Sysctl) Set(value int) error {
	if current, err := s.Get(); err == nil && current == value {
		return nil
	}
	if err := os.WriteFile(s.path(), []byte(strconv.Itoa(value)), 0); err != nil {
		return fmt.Errorf("setting sysctl %s to %d (run the agent once with --init-only and full privileges): %w", s, value, err)
	}
	return nil
}

// raise sets the value only if the current one is lower.
func (s Sysctl) raise(value int) error {
	if current, err := s.Get(); err != nil || current >= value {
		return err
	}
	return s.Set(value)
}
