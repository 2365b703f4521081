// Package nftables forwards Services with the tables "ip switchyard" and "ip6
// switchyard". It speaks netlink, runs no program, and touches no other table.
//
// No Service has a rule or a verdict of its own, because the kernel checks the whole table
// whenever one is added. A Service is a few elements in shared sets and maps (objects.go,
// slots.go), which a fixed set of rules looks up (layout.go, picker.go, firewall.go,
// affinity.go). So most changes write one or two elements.
//
// model.go works out what a change alters, commit.go orders the writes, and writer.go
// sends them. reader.go reads the table for readback.go, audit.go and inspect.go.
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
	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Backend implements [backend.Backend] in the network namespace in which it was made.
type Backend struct {
	model *model
	// needsReadBack is set at the start and after a failed write, when the model
	// does not know what the kernel holds.
	needsReadBack bool
	// adopted says that the model has taken over what it can from an earlier run.
	adopted bool

	// reader and writer share a socket, which needs the lock. The others are used without it.
	reader             reader
	writer             writer
	auditor, inspector reader

	log                           *zap.Logger
	syncFailures, cleanupFailures prometheus.Counter
}

// New returns a Backend, or an error that names what the kernel lacks. It
// changes nothing in the kernel's rules.
func New(settings backend.Settings) (*Backend, error) {
	b := &Backend{
		model: newModel(settings), needsReadBack: true, log: settings.Log,
		syncFailures:    metric.With(settings.Metrics).Counter("kubeproxy_sync_proxy_rules_nftables_sync_failures_total", "Writes to nftables that failed."),
		cleanupFailures: metric.With(settings.Metrics).Counter("kubeproxy_sync_proxy_rules_nftables_cleanup_failures_total", "Deletions of unused nftables chains that failed."),
	}
	for _, r := range [...]*reader{&b.reader, &b.auditor, &b.inspector} {
		var err error
		if *r, err = openReader(settings.Family); err != nil {
			b.Close()
			return nil, fmt.Errorf("nftables mode needs the kernel's netfilter interface (module nfnetlink): %w", err)
		}
	}
	if err := probe(b.reader, features); err != nil {
		b.Close()
		return nil, err
	}
	b.writer = writer{Batch: b.reader.NewBatch(), table: tableName, family: settings.Family}
	return b, nil
}

// Check returns the error that New would, without a Backend.
func Check(family state.Family) error {
	r, err := openReader(family)
	if err != nil {
		return err
	}
	defer r.Close()
	return probe(r, features)
}

func (b *Backend) Stage(node backend.Node, changes []backend.Change) { b.model.stage(node, changes) }

func (b *Backend) Intact(context.Context) (bool, error) {
	hasRules := false
	table, err := b.reader.table()
	if err == nil {
		err = b.reader.Dump(unix.NFT_MSG_GETRULE, request(unix.NFTA_RULE_CHAIN, servicesChain), func(nfnetlink.Attrs) { hasRules = true })
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return false, fmt.Errorf("looking for nftables table %s: %w", tableName, err)
	}
	return hasRules && !table.dormant, nil
}

func (b *Backend) Close() (err error) {
	for _, r := range [...]reader{b.reader, b.auditor, b.inspector} {
		if r.Conn != nil {
			err = errors.Join(err, r.Close())
		}
	}
	return err
}

// Remove deletes the family's table. It succeeds if there is none, also on a
// kernel without nftables.
func Remove(ctx context.Context, family state.Family) error {
	return RemoveTable(ctx, family, tableName)
}

// RemoveTable is Remove for a table of any name.
func RemoveTable(ctx context.Context, family state.Family, name string) error {
	conn, err := nfnetlink.Open(unix.NFNL_SUBSYS_NFTABLES, nfnetlink.Family(family))
	if err == nil {
		defer conn.Close()
		// Reading first tells a kernel without nftables from one that refuses the deletion.
		var request nfnetlink.Builder
		request.String(unix.NFTA_TABLE_NAME, name)
		err = conn.Get(unix.NFT_MSG_GETTABLE, request.Attrs(), nil)
	}
	if nfnetlink.Unsupported(err) {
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
