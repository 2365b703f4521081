// Package ipset speaks the kernel's ipset protocol over one lasting netlink
// socket. It knows nothing of Services, and touches only the sets that its caller names.
//
// The ipset calls of vishvananda/netlink 1.3.1 take 9 times the processor time to add
// an entry, and 22 times to list one. They also cannot list the sets' names without
// their entries, which a Commit may need: 750 ms at 10,000 entries, against 0.3 ms.
package ipset

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// maxEntries is the most that a hash set takes. Memory grows only with use.
	maxEntries = 1 << 24
	// batchSize keeps a message well below the 64 KB that an attribute can hold.
	batchSize = 400
)

// Errors that callers act on.
var (
	ErrUnsupported = errors.New("this kernel has no ipset")
	ErrNoSet       = errors.New("there is no such set")
	ErrInUse       = errors.New("an iptables rule still uses the set")
)

type Set struct {
	Name   string
	Type   Type
	Family state.Family
}

// Conn is a socket in the network namespace in which it was opened.
type Conn struct {
	socket interface {
		Get(kind uint16, request nfnetlink.Attrs, read func(nfnetlink.Attrs)) error
		Dump(kind uint16, request nfnetlink.Attrs, read func(nfnetlink.Attrs)) error
		Close() error
	}
}

// Open connects to the kernel, which loads its ipset module if need be.
func Open() (*Conn, error) {
	socket, err := nfnetlink.Open(unix.NFNL_SUBSYS_IPSET, unix.NFPROTO_UNSPEC)
	if err == nil {
		if err = socket.Get(nl.IPSET_CMD_PROTOCOL, request("").Attrs(), nil); err == nil {
			return &Conn{socket}, nil
		}
		socket.Close()
	}
	if nfnetlink.Unsupported(err) {
		return nil, ErrUnsupported
	}
	return nil, fmt.Errorf("asking the kernel for its ipset protocol: %w", err)
}

func (c *Conn) Close() error { return c.socket.Close() }

// Check fails unless the kernel could create the set.
func (c *Conn) Check(set Set) error {
	_, err := c.revision(set)
	return err
}

// revision chooses an old revision of the set's type, so that the host's ipset
// program can list the set even if it is older than the kernel.
func (c *Conn) revision(set Set) (uint8, error) {
	revision := uint8(1) // the first with SCTP
	err := c.socket.Get(nl.IPSET_CMD_TYPE, set.withType(request("")).Attrs(), func(a nfnetlink.Attrs) {
		revision = max(revision, uint8(a.Get(nl.IPSET_ATTR_REVISION_MIN).Uint32()))
	})
	if err != nil {
		return 0, fmt.Errorf("this kernel has no %s ipsets of type %s: %w", set.Family, set.Type, err)
	}
	return revision, nil
}

func (s Set) withType(b *nfnetlink.Builder) *nfnetlink.Builder {
	family := nfnetlink.Family(s.Family)
	if s.Type == Ports {
		family = unix.NFPROTO_UNSPEC
	}
	b.String(nl.IPSET_ATTR_TYPENAME, string(s.Type))
	b.Bytes(nl.IPSET_ATTR_FAMILY, []byte{family})
	return b
}

// Create makes a set, unless it exists with the same parameters.
func (c *Conn) Create(set Set) error {
	revision, err := c.revision(set)
	if err != nil {
		return err
	}
	b := set.withType(request(set.Name))
	b.Bytes(nl.IPSET_ATTR_REVISION, []byte{revision})
	data := b.Begin(nl.IPSET_ATTR_DATA)
	if set.Type == Ports {
		b.Uint16(nl.IPSET_ATTR_PORT_FROM|bigEndian, 0)
		b.Uint16(nl.IPSET_ATTR_PORT_TO|bigEndian, 65535)
	} else {
		b.Uint32(nl.IPSET_ATTR_MAXELEM|bigEndian, maxEntries)
	}
	b.End(data)
	return failure("creating", set.Name, c.socket.Get(nl.IPSET_CMD_CREATE, b.Attrs(), nil))
}

// Destroy removes a set, and succeeds if there is none.
func (c *Conn) Destroy(name string) error {
	if name == "" { // the kernel would destroy every set
		return errors.New("destroying an ipset: no name given")
	}
	err := c.socket.Get(nl.IPSET_CMD_DESTROY, request(name).Attrs(), nil)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return failure("destroying", name, err)
}

// Add puts entries into a set, passing over those that it has.
func (c *Conn) Add(set Set, entries []Entry) error {
	return failure("adding to", set.Name, c.edit(nl.IPSET_CMD_ADD, set, entries))
}

// Delete takes entries out of a set, passing over those that it lacks.
func (c *Conn) Delete(set Set, entries []Entry) error {
	return failure("deleting from", set.Name, c.edit(nl.IPSET_CMD_DEL, set, entries))
}

func (c *Conn) edit(command uint16, set Set, entries []Entry) error {
	for batch := range slices.Chunk(entries, batchSize) {
		b := request(set.Name)
		// The kernel takes a list only together with a line number.
		b.Uint32(nl.IPSET_ATTR_LINENO|bigEndian, 0)
		list := b.Begin(nl.IPSET_ATTR_ADT)
		for _, entry := range batch {
			entry.encode(b, set.Type)
		}
		b.End(list)
		if err := c.socket.Get(command, b.Attrs(), nil); err != nil {
			return err
		}
	}
	return nil
}

// Has reports whether the set exists and holds the entry.
func (c *Conn) Has(set Set, entry Entry) (bool, error) {
	b := request(set.Name)
	entry.encode(b, set.Type)
	err := c.socket.Get(nl.IPSET_CMD_TEST, b.Attrs(), nil)
	// For this command the kernel's "exists" error means that the entry does not.
	if errors.Is(err, unix.Errno(nl.IPSET_ERR_EXIST)) || errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return err == nil, failure("searching", set.Name, err)
}

// List returns a set's entries, or an error that is ErrNoSet.
func (c *Conn) List(name string) (map[Entry]struct{}, error) {
	entries := map[Entry]struct{}{}
	err := c.socket.Dump(nl.IPSET_CMD_LIST, request(name).Attrs(), func(a nfnetlink.Attrs) {
		for entry := range a.Get(nl.IPSET_ATTR_ADT).Values() {
			entries[decodeEntry(entry)] = struct{}{}
		}
	})
	return entries, failure("listing", name, err)
}

func (c *Conn) Names() (names []string, _ error) {
	const namesOnly = 1 << 1 // IPSET_FLAG_LIST_SETNAME
	b := request("")
	b.Uint32(nl.IPSET_ATTR_FLAGS|bigEndian, namesOnly)
	err := c.socket.Dump(nl.IPSET_CMD_LIST, b.Attrs(), func(a nfnetlink.Attrs) { names = append(names, a.Get(nl.IPSET_ATTR_SETNAME).Text()) })
	return names, failure("listing", "names", err)
}

// request begins a command about the set of that name, or about none.
func request(name string) *nfnetlink.Builder {
	b := &nfnetlink.Builder{}
	b.Bytes(nl.IPSET_ATTR_PROTOCOL, []byte{nl.IPSET_PROTOCOL})
	if name != "" {
		b.String(nl.IPSET_ATTR_SETNAME, name)
	}
	return b
}

// failure puts ipset's private error numbers into words.
func failure(doing, name string, err error) error {
	if err == nil {
		return nil
	}
	switch errno, _ := errors.AsType[unix.Errno](err); {
	case errno == unix.ENOENT:
		err = ErrNoSet
	case errno == nl.IPSET_ERR_BUSY:
		err = ErrInUse
	case errno >= nl.IPSET_ERR_PRIVATE:
		err = nl.IPSetError(errno)
	}
	return fmt.Errorf("%s ipset %s: %w", doing, name, err)
}
