package migrate

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	"github.com/switchyard-proxy/switchyard/internal/pause"
)

const (
	lookPeriod = time.Second
	// reminderPeriod is how often a wait says what it is waiting for.
	reminderPeriod = 20 * time.Second
	barWidth       = 20
	// mostListed bounds the late nodes, and the batches, that get a line of their own.
	mostListed = 10
)

func (m *Migration) say(format string, args ...any) { fmt.Fprintf(m.Printer.Out, format+"\n", args...) }

func (m *Migration) plan(where string, batches [][]string) {
	m.say("These nodes will move %s:", where)
	for i, batch := range batches[:min(len(batches), mostListed)] {
		m.say("  batch %d: %s", i+1, show.Names(batch, len(batch)))
	}
	if len(batches) > mostListed {
		m.say("  and %d more, in %d batches", len(slices.Concat(batches[mostListed:]...)), len(batches)-mostListed)
	}
}

func (m *Migration) progress(done, all int, word string) {
	filled := barWidth * done / max(all, 1)
	m.say("[%s%s] %d of %d %s", strings.Repeat("#", filled), strings.Repeat(".", barWidth-filled), done, all, word)
}

// finish ends a run that has moved every node that is ready.
func (m *Migration) finish(notReady []*corev1.Node, next string) error {
	if len(notReady) > 0 {
		m.say("Left out, because they are not ready: %s. Run the same command again once they are.", show.Names(names(notReady), len(notReady)))
		return ErrStopped
	}
	m.say("%s", strings.TrimSpace("Done. "+next))
	return nil
}

// await repeats look until it has no node to name, and the reason for each. When the time
// is up it prints and returns those that are left. It outlasts errors until then.
func (m *Migration) await(ctx context.Context, nodes []string, look func(nodes []string) (map[string]string, error)) (late []string, _ error) {
	deadline, reminder := time.Now().Add(m.Timeout), time.Now().Add(reminderPeriod)
	for gap := time.Duration(0); len(nodes) > 0; gap = lookPeriod {
		if !pause.For(ctx, gap) {
			return nil, ctx.Err()
		}
		pending, err := look(nodes)
		expired := time.Now().After(deadline)
		if err != nil && expired {
			return nil, err
		} else if err != nil {
			continue
		}
		nodes = slices.Sorted(maps.Keys(pending))
		if !expired && time.Now().Before(reminder) {
			continue
		}
		// An autoscaler may have deleted a node, which would then be waited for in vain.
		nodes = slices.DeleteFunc(nodes, func(node string) bool { return m.Cluster.IsGone(ctx, node) })
		for _, node := range nodes[:min(len(nodes), mostListed)] {
			m.say("  waiting for %s: %s", node, pending[node])
		}
		if reminder = time.Now().Add(reminderPeriod); expired {
			return nodes, ctx.Err()
		}
	}
	return nil, nil
}
