package harness

import (
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// DrainFlag turns an agent's drain hook on.
var DrainFlag = fmt.Sprint("--drain-port=", proxy.DrainPort)

// Hook is a call of the drain hook, as a kubelet makes it.
type Hook struct {
	t     testing.TB
	url   string
	ended chan struct{}
	// These are set once it has ended.
	answer string
	held   time.Duration
}

// CallHook calls the drain port of an IP from a host. It does not wait.
func CallHook(t testing.TB, from *lab.Host, ip netip.Addr, path string) *Hook {
	h := &Hook{t: t, url: "http://" + netip.AddrPortFrom(ip, proxy.DrainPort).String() + path, ended: make(chan struct{})}
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, h.url, nil)
	Must(t, err)
	go func() {
		defer close(h.ended)
		began, client := time.Now(), http.Client{Transport: &http.Transport{DialContext: from.Net.Dial}}
		response, err := client.Do(request)
		if err == nil {
			defer response.Body.Close()
			var body []byte
			body, err = io.ReadAll(response.Body)
			h.answer = fmt.Sprintf("%d %s", response.StatusCode, body)
		}
		if h.held = time.Since(began); err != nil {
			h.answer = err.Error()
		}
	}()
	return h
}

// IsHeld fails the test if any of the calls ends within a second.
func IsHeld(hooks ...*Hook) {
	time.Sleep(time.Second)
	for _, h := range hooks {
		h.t.Helper()
		select {
		case <-h.ended:
			h.t.Fatalf("%s should be held, and ended after %s with: %s", h.url, h.held, h.answer)
		default:
		}
	}
}

// Ends waits for the call, and wants a phrase in its status and body, or in its error, after at least some time.
func (h *Hook) Ends(phrase string, least time.Duration) {
	h.t.Helper()
	select {
	case <-h.ended:
	case <-time.After(*waitTimeout):
		h.t.Fatalf("%s is still held, and should end with %q", h.url, phrase)
	}
	if !strings.Contains(h.answer, phrase) || h.held < least {
		h.t.Errorf("%s ended after %s with %q; want %q, after at least %s", h.url, h.held, h.answer, phrase, least)
	}
}
