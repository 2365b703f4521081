package state

import (
	"errors"
	"fmt"
	"slices"
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// ErrMismatch means that an update does not fit the view it was applied to.
var ErrMismatch = errors.New("the update does not match the view")

// Update gathers patches beside a view, which is untouched until Commit. The
// view must not change in between. After an error the Update is of no more use.
type Update struct {
	view   *View
	drafts [len(Levels)]draft
	// Triggers has, by Service, the times of the events behind the changes.
	Triggers map[Name][]time.Time
}

// draft is a layer as the patches so far would leave it.
type draft struct {
	base       *Layer
	changed    map[Name]*Entry
	digest     Digest
	unverified bool // patched since its digest was last compared
}

// Begin starts an update of the view.
func (v *View) Begin() *Update {
	u := &Update{view: v, Triggers: map[Name][]time.Time{}}
	for level := range u.drafts {
		u.drafts[level] = draft{base: &v[level], changed: map[Name]*Entry{}, digest: v[level].digest}
	}
	return u
}

// Add takes in one patch.
func (u *Update) Add(patch *pb.Patch) error {
	level, err := ParseLevel(patch.GetLayer())
	if err != nil {
		return err
	}
	if err := u.drafts[level].add(patch, u.Triggers); err != nil {
		return fmt.Errorf("patching the %s layer: %w", level, err)
	}
	return nil
}

// Stack returns one Service's entries as Commit would leave them.
func (u *Update) Stack(name Name) Stack {
	return Stack{u.drafts[Cluster].get(name), u.drafts[Zone].get(name), u.drafts[Own].get(name)}
}

// Commit makes the update part of the view, unless a layer's digest was left
// unchecked. It calls changed, if set, for each entry that differs in each layer.
func (u *Update) Commit(changed func(name Name, before, after *Entry)) error {
	for level, d := range u.drafts {
		if d.unverified {
			return fmt.Errorf("%w: it ends without a digest of the %s layer", ErrMismatch, Level(level))
		}
	}
	for _, d := range u.drafts {
		for name, entry := range d.changed {
			if before := d.base.Get(name); before.Digest() != entry.Digest() {
				d.base.Put(name, entry)
				if changed != nil {
					changed(name, before, entry)
				}
			}
		}
	}
	return nil
}

func (d *draft) add(patch *pb.Patch, triggers map[Name][]time.Time) error {
	d.unverified = true
	if err := d.clear(patch); err != nil {
		return err
	}
	unpacked, err := decompress(patch.GetCompressed())
	if err != nil {
		return err
	}
	for _, change := range slices.Concat(patch.GetChanges(), unpacked) {
		name := Name(change.GetService())
		entry, err := d.get(name).Apply(change)
		if err != nil {
			return fmt.Errorf("%w: Service %q: %w", ErrMismatch, name, err)
		}
		d.put(name, entry)
		for _, ms := range change.GetTriggeredUnixMs() {
			triggers[name] = append(triggers[name], time.UnixMilli(ms))
		}
	}
	if len(patch.GetDigest()) == 0 {
		return nil
	}
	want, err := ParseDigest(patch.GetDigest())
	if err != nil {
		return err
	}
	if d.digest != want {
		return fmt.Errorf("%w: the digest is %s and should be %s", ErrMismatch, d.digest, want)
	}
	d.unverified = false
	return nil
}

func (d *draft) clear(patch *pb.Patch) error {
	if !patch.GetClear() && len(patch.GetClearBuckets()) == 0 {
		return nil
	}
	var buckets [BucketCount]bool
	for _, bucket := range patch.GetClearBuckets() {
		if bucket >= BucketCount {
			return fmt.Errorf("there is no bucket %d", bucket)
		}
		buckets[bucket] = true
	}
	for _, entries := range [...]map[Name]*Entry{d.changed, d.base.entries} {
		for name := range entries {
			if patch.GetClear() || buckets[name.Bucket()] {
				d.put(name, nil)
			}
		}
	}
	return nil
}

func (d *draft) get(name Name) *Entry {
	if entry, ok := d.changed[name]; ok {
		return entry
	}
	return d.base.Get(name)
}

func (d *draft) put(name Name, entry *Entry) {
	d.digest = d.digest.Minus(d.get(name).Digest()).Plus(entry.Digest())
	d.changed[name] = entry
}
