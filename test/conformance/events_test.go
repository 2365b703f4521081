//go:build integration

package conformance

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
)

// event describes an Event. An empty reason or action matches any.
type event struct{ severity, kind, name, reason, action string }

// eventLog judges the Events of one group. Without an API server there are
// none, and it asks for none.
type eventLog struct{ s *stage }

// watchEvents forgets the Events of earlier groups, whose objects had the same names.
func (s *stage) watchEvents() eventLog {
	if hasAPIServer() {
		s.must(s.API.Client.EventsV1().Events(metav1.NamespaceDefault).DeleteCollection(context.Background(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	}
	return eventLog{s}
}

func (l eventLog) want(e event)   { l.s.t.Helper(); l.await(e, true) }
func (l eventLog) wantNo(e event) { l.s.t.Helper(); l.await(e, false) }

func (l eventLog) await(e event, want bool) {
	l.s.t.Helper()
	if !hasAPIServer() {
		return
	}
	harness.Eventually(l.s.t, func() error {
		list, err := l.s.API.Client.EventsV1().Events(metav1.NamespaceAll).List(l.s.t.Context(), metav1.ListOptions{})
		if err != nil {
			return err
		}
		var all []event
		for _, item := range list.Items {
			all = append(all, event{item.Type, item.Regarding.Kind, item.Regarding.Name, item.Reason, item.Action})
		}
		matches := func(got event) bool {
			return got == event{e.severity, e.kind, e.name, cmp.Or(e.reason, got.reason), cmp.Or(e.action, got.action)}
		}
		if slices.ContainsFunc(all, matches) != want {
			return fmt.Errorf("want the Event %v: %t; there are %v", e, want, all)
		}
		return nil
	})
}

func warningOn(service string) event {
	return event{severity: "Warning", kind: "Service", name: service}
}
