//go:build e2e

package e2e

import (
	"context"
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

var (
	registry    = flag.String("registry", "localhost", "what goes before the images' names")
	tag         = flag.String("tag", "dev", "the tag of the images under test")
	checkout    = flag.String("checkout", "../..", "the checkout whose chart and manifest are under test")
	releasedTag = flag.String("released-tag", "released", "the tag of the images to upgrade from")
	released    = flag.String("released", "", "the checkout of the release to upgrade from")
	podCIDR     = flag.String("pod-cidr", "10.244.0.0/16", "the range of all pods")
	machines    = flag.String("machines", "", "a program that has the verbs of scripts/cluster: on, add, remove, stop, start and cni")
)

// timeout is generous, but shorter than the five minutes after which the scheduler looks at a stuck pod again.
const timeout = 4 * time.Minute

// eventually repeats try until it returns nil, and otherwise ends the test with its last error.
func eventually(t *testing.T, try func() error) {
	t.Helper()
	var last error
	if wait.PollUntilContextTimeout(t.Context(), time.Second, timeout, true, func(context.Context) (bool, error) {
		last = try()
		return last == nil, nil
	}) != nil {
		t.Fatal(last)
	}
}

// throughout ends the test as soon as check fails within the period.
func throughout(t *testing.T, period time.Duration, check func() error) {
	t.Helper()
	for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(time.Second / 2) {
		must(t, check())
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func contains(text, want string) error {
	if !strings.Contains(text, want) {
		return fmt.Errorf("want %q in:\n%s", want, text)
	}
	return nil
}
