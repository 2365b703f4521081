package state

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/internal/sorted"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Record is one item of a layer, exactly as it was sent. It is an endpoint or a
// header, which is a Service's Spec, a Node, or the cluster's settings.
type Record string

func (r Record) Compare(other Record) int { return strings.Compare(string(r), string(other)) }

// Entry is one Service's records in one layer. It is immutable, so it can be
// shared without locks. A nil *Entry has no records, and no other Entry is empty.
type Entry struct {
	name      Name
	header    Record
	endpoints sorted.Set[Record]
	digest    Digest
}

// NewEntry returns an entry, or nil if there are no records. It reorders endpoints.
func NewEntry(name Name, header Record, endpoints []Record) *Entry {
	if header == "" && len(endpoints) == 0 {
		return nil
	}
	e := &Entry{name: name, header: header, endpoints: sorted.Of(endpoints...)}
	e.digest = hash(name, headerRecord, header)
	for record := range e.endpoints.All() {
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

// Endpoints returns the endpoint records.
func (e *Entry) Endpoints() sorted.Set[Record] {
	if e == nil {
		return sorted.Set[Record]{}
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
	removed, added := from.Endpoints().Diff(to.Endpoints())
	change.Removed, change.Added = convert(removed, Record.bytes), convert(added, Record.bytes)
	return change
}

func (r Record) bytes() []byte { return []byte(r) }

func recordOf(encoded []byte) Record { return Record(encoded) }

// Apply returns the entry after a change. It fails if the change was made for
// an entry with other records.
func (e *Entry) Apply(change *pb.Change) (*Entry, error) {
	if change.GetClear() {
		e = nil
	}
	header := cmp.Or(Record(change.GetHeader()), e.Header())
	return e.Edit(Name(change.GetService()), header, convert(change.GetRemoved(), recordOf), convert(change.GetAdded(), recordOf))
}

// Edit returns the entry with a header, without some endpoints, and then with some others.
// It costs what changes, and reorders both lists.
func (e *Entry) Edit(name Name, header Record, removed, added []Record) (*Entry, error) {
	if slices.Contains(added, "") {
		return nil, errors.New("it adds an empty endpoint")
	}
	endpoints, err := e.Endpoints().Edit(removed, added)
	if err != nil || (header == "" && endpoints.Empty()) {
		return nil, err
	}
	digest := e.Digest().Minus(hash(name, headerRecord, e.Header())).Plus(hash(name, headerRecord, header))
	for _, record := range removed {
		digest = digest.Minus(hash(name, endpointRecord, record))
	}
	for _, record := range added {
		digest = digest.Plus(hash(name, endpointRecord, record))
	}
	return &Entry{name, header, endpoints, digest}, nil
}
