// Package nftables forwards Services with the tables "ip switchyard" and "ip6
// switchyard". It speaks netlink, runs no program, and touches no other table.
//
// The rules are the same for any number of Services (layout.go). A Service is a
// few elements in shared sets and maps (objects.go, slots.go), so most changes
// write one or two elements. Only affinity and source ranges add chains.
//
// model.go works out what a change alters, commit.go orders the writes, and
// writer.go sends them. readback.go reads the table, and compare.go finds drift.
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

	conn   *nfnetlink.Conn
	writer writer

	log                           *zap.Logger
	syncFailures, cleanupFailures prometheus.Counter
}

// New returns a Backend, or an error that names what the kernel lacks. It
// changes nothing in the kernel's rules.
func New(settings backend.Settings) (*Backend, error) {
	conn, err := nfnetlink.Open(unix.NFNL_SUBSYS_NFTABLES, nfnetlink.Family(settings.Family))
	if err != nil {
		return nil, fmt.Errorf("nftables mode needs the kernel's netfilter interface (module nfnetlink): %w", err)
	}
	if err := probe(conn, settings.Family, features); err != nil {
		conn.Close()
		return nil, err
	}
	return &Backend{
		model: newModel(settings), needsReadBack: true, conn: conn, log: settings.Log,
		writer:          writer{Batch: conn.NewBatch(), table: tableName, family: settings.Family},
		syncFailures:    metric.With(settings.Metrics).Counter("kubeproxy_sync_proxy_rules_nftables_sync_failures_total", "Writes to nftables that failed."),
		cleanupFailures: metric.With(settings.Metrics).Counter("kubeproxy_sync_proxy_rules_nftables_cleanup_failures_total", "Deletions of unused nftables chains that failed."),
	}, nil
}

func (b *Backend) Stage(node backend.Node, changes []backend.Change) { b.model.stage(node, changes) }

// ReadBack implements [backend.Backend]. A missing table is one difference, not
// one for each object in it.
func (b *Backend) ReadBack(ctx context.Context, intent backend.Intent) ([]backend.Difference, error) {
	found, err := listTable(ctx, b.conn, b.model)
	if err != nil {
		return nil, fmt.Errorf("reading nftables table %s: %w", tableName, err)
	}
	if intent == backend.Repair {
		b.needsReadBack = false
	}
	return b.model.compare(found, intent), nil
}

func (b *Backend) Intact(context.Context) (bool, error) {
	hasRules := false
	table, err := readTable(b.conn)
	if err == nil {
		err = b.conn.Dump(unix.NFT_MSG_GETRULE, request(unix.NFTA_RULE_CHAIN, servicesChain), func(nfnetlink.Attrs) { hasRules = true })
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return false, fmt.Errorf("looking for nftables table %s: %w", tableName, err)
	}
	return hasRules && !table.dormant, nil
}

func (b *Backend) Close() error { return b.conn.Close() }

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
