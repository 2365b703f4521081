// Package checkpoint keeps an agent's view on disk, so that a node that restarts
// can forward before it has heard from a replica. It never touches the rules,
// and a disk that fails or hangs does not stop forwarding.
//
// A checkpoint is large, so it is saved lazily. Rules outlive the agent, so after
// a crash they may be newer than the checkpoint, and writing it would take the node
// backwards. The write-ahead marker prevents that. Before a view can reach the
// kernel, its versions and digests go into a small file. At the next start, a
// checkpoint with the marker's digests is no older than the rules, and may be
// written at once. Any other is written only if the rules are gone. The marker is
// never synced: only a reboot can lose it, and a reboot clears the rules too. It
// holds the boot ID, so one that survives a reboot is ignored.
//
// When the marker cannot be written, the old one stays on the disk, and would later
// vouch for an old checkpoint. So the agent then leaves a notice in the kernel that
// the marker is void (void.go), and goes on without it.
package checkpoint

import "github.com/switchyard-proxy/switchyard/dataplane/internal/desired"

// Assess decides how far a checkpoint may be used by an agent in the given mode.
// saved and marker are nil if there is none. hasRules says that the kernel has an
// earlier run's rules.
func Assess(saved *Checkpoint, marker *Marker, mode string, hasRules bool) desired.Snapshot {
	believed := marker != nil && !marker.Void
	initial := desired.Snapshot{RulesOfUnknownAge: !believed && (hasRules || marker != nil)}
	if saved != nil {
		initial.View, initial.Node, initial.Versions, initial.Replicas = saved.View, saved.LastNode, saved.Versions, saved.Replicas
	}
	if believed {
		// These go into the hello, which keeps replicas that lag behind the rules from serving the agent.
		initial.Versions = marker.Versions
	}
	switch {
	case saved == nil:
		initial.Origin = desired.NoView
	case believed && marker.Digests == saved.View.Digests():
		initial.Origin = desired.CurrentCheckpoint
	case marker != nil && marker.Mode != mode:
		initial.Origin = desired.SupersededCheckpoint
	default:
		initial.Origin = desired.OutdatedCheckpoint
	}
	return initial
}
