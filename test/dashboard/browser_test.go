//go:build integration

package dashboard

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/switchyard-proxy/switchyard/test/harness"
)

var screenshots = flag.String("screenshots", "", "a folder to save pictures of the page in")

// browser is a headless Chromium with one tab.
type browser struct {
	t   testing.TB
	ctx context.Context
}

// newBrowser fails the test if the page ever throws, or breaks its own security policy.
func newBrowser(t testing.TB) browser {
	t.Helper()
	options := []chromedp.ExecAllocatorOption{chromedp.Flag("no-sandbox", os.Geteuid() == 0)}
	for _, name := range []string{
		"headless", "hide-scrollbars", "disable-gpu", "disable-quic", "no-first-run",
		"disable-background-networking", "disable-component-update", "disable-sync",
	} {
		options = append(options, chromedp.Flag(name, true))
	}
	ctx, quit := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeTab := chromedp.NewContext(ctx)
	console, drained := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(drained)
		for message, err := range console {
			if err != nil {
				return
			}
			if message.IsException() || strings.Contains(message.String(), "Content Security Policy") {
				t.Errorf("the page's console says: %s", message)
			}
		}
	}()
	t.Cleanup(func() {
		closeTab()
		quit()
		<-drained
	})
	b := browser{t, ctx}
	b.do(chromedp.EmulateViewport(1400, 1000))
	return b
}

func (b browser) in(t testing.TB) browser { return browser{t, b.ctx} }

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, harness.WaitTimeout())
	defer cancel()
	harness.Must(b.t, chromedp.Do(ctx, steps...))
}

// open loads the page afresh, even if only the fragment differs.
func (b browser) open(url string) {
	b.t.Helper()
	b.do(chromedp.Navigate("about:blank"), chromedp.Navigate(url))
}

func (b browser) click(selector string) {
	b.t.Helper()
	b.do(chromedp.Click(chromedp.CSS(selector)))
}

func (b browser) back() {
	b.t.Helper()
	evaluate[bool](b, "history.back(), true")
}

func (b browser) press(keys string) {
	b.t.Helper()
	b.do(chromedp.KeyEvent(keys))
}

func evaluate[T any](b browser, script string) T {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](script))
	harness.Must(b.t, err)
	return value
}

// await waits until a script gives the value wanted.
func await[T any](b browser, script string, want T) {
	b.t.Helper()
	eventually(b.t, func() error {
		got, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](script))
		if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); err == nil && diff != "" {
			err = fmt.Errorf("%s (-want +got):\n%s", script, diff)
		}
		return err
	})
}

// shows waits until the visible elements that a selector finds have just these texts.
func (b browser) shows(selector string, texts ...string) {
	b.t.Helper()
	await(b, fmt.Sprintf(`[...document.querySelectorAll(%q)].filter(e => e.checkVisibility()).map(e => e.textContent)`, selector), texts)
}

// paints waits until the map has pixels in the colours of just these states.
func (b browser) paints(states ...string) {
	b.t.Helper()
	await(b, `(() => {
		const style = getComputedStyle(document.body), pixels = new Set();
		for (const canvas of document.querySelectorAll("#map canvas")) {
			new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer).forEach(p => pixels.add(p));
		}
		const solid = [...pixels].map(p => new Uint8Array(Uint32Array.of(p).buffer)).filter(p => p[3] > 128);
		return ["in_sync", "behind", "failing", "stale", "disconnected", "no_agent", "unknown"].filter(state => {
			const colour = style.getPropertyValue("--" + state).match(/\w\w/g).map(hex => parseInt(hex, 16));
			return solid.some(p => colour.every((c, i) => Math.abs(c - p[i]) < 4));
		});
	})()`, states)
}

func (b browser) prefer(scheme string) {
	b.t.Helper()
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	harness.Must(b.t, err)
}

func (b browser) photograph(name string) {
	b.t.Helper()
	if *screenshots == "" {
		return
	}
	picture, err := chromedp.Run(b.ctx, chromedp.CaptureScreenshot())
	harness.Must(b.t, err)
	harness.Must(b.t, os.WriteFile(filepath.Join(*screenshots, name+".png"), picture, 0o644))
}

// photographEachWay takes four pictures: light and dark, wide and narrow.
func (b browser) photographEachWay(name string) {
	b.t.Helper()
	for _, width := range []int64{390, 1400} {
		for _, scheme := range []string{"dark", "light"} {
			if *screenshots != "" {
				b.do(chromedp.EmulateViewport(width, 1000+max(1400-width, 0)))
				b.prefer(scheme)
				time.Sleep(300 * time.Millisecond) // the map is drawn again
				b.photograph(fmt.Sprintf("%s-%d-%s", name, width, scheme))
			}
		}
	}
}
