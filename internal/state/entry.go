package state

import (
	"errors"
	"slices"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Record is one item of a layer, exactly as it was sent. It is an endpoint or a
// header, which is a Service's Spec, a Node, or the cluster's settings.
type Record string

// Entry is one Service's records in one layer. It is immutable, so it can be
// shared without locks. A nil *Entry has no records, and no other Entry is empty.
type Entry struct {
	name      Name
	header    Record
	endpoints []Record // sorted, distinct
	digest    Digest
}

// NewEntry returns an entry that owns endpoints, or nil if there are no records.
func NewEntry(name Name, header Record, endpoints []Record) *Entry {
	if header == "" && len(endpoints) == 0 {
		return nil
	}
	slices.Sort(endpoints)
	e := &Entry{name: name, header: header, endpoints: slices.Compact(endpoints)}
	e.digest = hash(name, headerRecord, header)
	for _, record := range e.endpoints {
		e.digest = e.digest.Plus(hash(name, endpointRecord, record))
	}
	return e
}

// Name returns the Service's name. The entry must not be nil.
func (e *Entry) Name() Name { return e.name }

// Header returns the header record, or "" for none.
func (e *Entry) Header() Record {
	if e == nil {
		return ""
	}
	return e.header
}

// Endpoints returns the endpoint records, which the caller must not change.
func (e *Entry) Endpoints() []Record {
	if e == nil {
		return nil
	}
	return e.endpoints
}

// Digest returns the sum of the entry's records.
func (e *Entry) Digest() Digest {
	if e == nil {
		return Digest{}
	}
	return e.digest
}

// Diff returns the change that turns one entry into another, or nil if they
// are the same.
func Diff(name Name, from, to *Entry) *pb.Change {
	if from.Digest() == to.Digest() {
		return nil
	}
	change := &pb.Change{Service: string(name)}
	if to == nil || (to.header == "" && from.Header() != "") {
		change.Clear, from = true, nil
	}
	if to.Header() != from.Header() {
		change.Header = []byte(to.header)
	}
	before, after := from.Endpoints(), to.Endpoints()
	for len(before) > 0 || len(after) > 0 {
		switch {
		case len(after) == 0 || (len(before) > 0 && before[0] < after[0]):
			change.Removed, before = append(change.Removed, []byte(before[0])), before[1:]
		case len(before) == 0 || after[0] < before[0]:
			change.Added, after = append(change.Added, []byte(after[0])), after[1:]
		default:
			before, after = before[1:], after[1:]
		}
	}
	return change
}

// Apply returns the entry after a change. It fails if the change was made for
// an entry with other records.
func (e *Entry) Apply(change *pb.Change) (*Entry, error) {
	next := Entry{name: Name(change.GetService())}
	if e != nil && !change.GetClear() {
		next = *e
	}
	if header := Record(change.GetHeader()); header != "" {
		next.digest = next.digest.Minus(hash(next.name, headerRecord, next.header)).Plus(hash(next.name, headerRecord, header))
		next.header = header
	}
	if err := next.remove(sortedRecords(change.GetRemoved())); err != nil {
		return nil, err
	}
	if err := next.add(sortedRecords(change.GetAdded())); err != nil {
		return nil, err
	}
	if next.header == "" && len(next.endpoints) == 0 {
		return nil, nil
	}
	return &next, nil
}

func (e *Entry) remove(records []Record) error {
	if len(records) == 0 {
		return nil
	}
	kept, rest := make([]Record, 0, len(e.endpoints)), e.endpoints
	for _, record := range records {
		i, found := slices.BinarySearch(rest, record)
		if !found {
			return errors.New("it removes an endpoint that is absent")
		}
		kept, rest = append(kept, rest[:i]...), rest[i+1:]
		e.digest = e.digest.Minus(hash(e.name, endpointRecord, record))
	}
	kept = append(kept, rest...)
	e.endpoints = kept
	return nil
}

func (e *Entry) add(records []Record) error {
	if len(records) == 0 {
		return nil
	}
	merged, rest := make([]Record, 0, len(e.endpoints)+len(records)), e.endpoints
	for n, record := range records {
		i, found := slices.BinarySearch(rest, record)
		if found || record == "" || (n > 0 && records[n-1] == record) {
			return errors.New("it adds an endpoint that is empty or already present")
		}
		merged, rest = append(append(merged, rest[:i]...), record), rest[i:]
		e.digest = e.digest.Plus(hash(e.name, endpointRecord, record))
	}
	merged = append(merged, rest...)
	e.endpoints = merged
	return nil
}

func sortedRecords(encoded [][]byte) []Record {
	records := make([]Record, len(encoded))
	for i, b := range encoded {
		records[i] = Record(b)
	}
	slices.Sort(records)
	return records
}
