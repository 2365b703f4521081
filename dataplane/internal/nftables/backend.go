// Package nftables forwards Services with the tables "ip switchyard" and "ip6
// switchyard". It speaks netlink, runs no program, and touches no other table.
//
// The rules are the same for any number of Services (layout.go), and a Service
// is elements in sets that all share (footprint.go), so most changes write one
// or two elements. Only affinity and source ranges need chains of their own.
//
// A change goes from footprint.go to picture.go, which works out what differs,
// then to commit.go, which orders the writes, and writer.go, which sends them.
// Reading back is survey.go and then compare.go.
package nftables

import (
	"context"
	"errors"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Backend implements [backend.Backend] in the network namespace in which it was made.
type Backend struct {
	picture *picture
	// informed says that the picture's belief about the kernel can be relied on.
	informed bool

	conn   *nfnetlink.Conn
	writer writer

	log                           *zap.Logger
	syncFailures, cleanupFailures prometheus.Counter
}

var _ backend.Backend = (*Backend)(nil)

// New returns a Backend, or an error that names what the kernel lacks. It
// changes nothing in the kernel's rules.
func New(settings backend.Settings) (*Backend, error) {
	conn, err := nfnetlink.Open(netfilterFamily(settings.Family))
	if err != nil {
		return nil, fmt.Errorf("nftables mode needs the kernel's netfilter interface (module nfnetlink): %w", err)
	}
	b := &Backend{
		picture: newPicture(settings),
		conn:    conn,
		writer:  writer{Batch: conn.NewBatch(), table: tableName, family: settings.Family},
		log:     settings.Log,
		syncFailures: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "kubeproxy_sync_proxy_rules_nftables_sync_failures_total",
			Help: "Writes to nftables that failed.",
		}),
		cleanupFailures: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "kubeproxy_sync_proxy_rules_nftables_cleanup_failures_total",
			Help: "Deletions of unused nftables chains that failed.",
		}),
	}
	if err = probe(conn, settings.Family, features); err == nil {
		err = errors.Join(settings.Metrics.Register(b.syncFailures), settings.Metrics.Register(b.cleanupFailures))
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return b, nil
}

// Stage implements [backend.Backend].
func (b *Backend) Stage(node backend.Node, changes []backend.Change) { b.picture.stage(node, changes) }

// ReadBack implements [backend.Backend]. A missing table is one difference, not
// one for each object in it.
func (b *Backend) ReadBack(ctx context.Context, intent backend.Intent) ([]backend.Difference, error) {
	found, err := takeSurvey(ctx, b.conn, b.picture)
	if err != nil {
		return nil, fmt.Errorf("reading nftables table %s: %w", tableName, err)
	}
	b.informed = b.informed || intent == backend.Repair
	return b.picture.compare(found, intent), nil
}

// Intact implements [backend.Backend].
func (b *Backend) Intact(context.Context) (bool, error) {
	hasRules := false
	table, err := readTable(b.conn)
	if err == nil {
		err = b.conn.Dump(unix.NFT_MSG_GETRULE, about(unix.NFTA_RULE_CHAIN, servicesChain), func(nfnetlink.Attrs) { hasRules = true })
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return false, fmt.Errorf("looking for nftables table %s: %w", tableName, err)
	}
	return hasRules && !table.dormant, nil
}

// Close implements [backend.Backend].
func (b *Backend) Close() error { return b.conn.Close() }

// Remove deletes the family's table. It succeeds if there is none, also on a
// kernel without nftables.
func Remove(ctx context.Context, family state.Family) error {
	return RemoveTable(ctx, family, tableName)
}

// RemoveTable is Remove for a table of any name.
func RemoveTable(ctx context.Context, family state.Family, name string) error {
	conn, err := nfnetlink.Open(netfilterFamily(family))
	if err == nil {
		defer conn.Close()
		// Asking tells a kernel without nftables from one that refuses the deletion.
		if _, err = readTable(conn); name != tableName && errors.Is(err, unix.ENOENT) {
			err = nil
		}
	}
	if errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EINVAL) {
		return nil
	}
	if err == nil {
		w := writer{Batch: conn.NewBatch(), table: name, ctx: ctx}
		w.deleteTable()
		err = w.flush()
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("deleting the %s nftables table %s: %w", family, name, err)
	}
	return nil
}
