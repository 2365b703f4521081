// Package ipset speaks the kernel's ipset protocol over one lasting netlink
// socket. It knows nothing of Services, and touches only the sets that its caller names.
//
// The ipset calls of vishvananda/netlink 1.3.1 take 9 times the processor time to add
// an entry, and 22 times to list one. They also cannot list the sets' names without
// their entries, which a Commit may need: 750 ms at 10,000 entries, against 0.3 ms.
package ipset

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// maxEntries is the most that a hash set takes. Memory grows only with use.
	maxEntries = 1 << 24
	// batchSize keeps a message well below the 64 KB that an attribute can hold.
	batchSize    = 400
	headerLength = 4 // struct nfgenmsg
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
type Conn struct{ socket *netlink.Conn }

// Open connects to the kernel, which loads its ipset module if need be.
func Open() (*Conn, error) {
	socket, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, ErrUnsupported
	} else if err != nil {
		return nil, fmt.Errorf("opening a netfilter socket: %w", err)
	}
	c := &Conn{socket}
	if err := c.call(nl.IPSET_CMD_PROTOCOL, 0, "", nil, nil); err != nil {
		socket.Close()
		if errors.Is(err, unix.EINVAL) { // what nfnetlink says of an unknown subsystem
			return nil, ErrUnsupported
		}
		return nil, fmt.Errorf("asking the kernel for its ipset protocol: %w", err)
	}
	return c, nil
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
	err := c.call(nl.IPSET_CMD_TYPE, 0, "", set.encodeType, func(d *netlink.AttributeDecoder) {
		if d.Type() == nl.IPSET_ATTR_REVISION_MIN {
			revision = max(revision, d.Uint8())
		}
	})
	if err != nil {
		return 0, fmt.Errorf("this kernel has no %s ipsets of type %s: %w", set.Family, set.Type, err)
	}
	return revision, nil
}

func (s Set) encodeType(e *netlink.AttributeEncoder) {
	e.String(nl.IPSET_ATTR_TYPENAME, string(s.Type))
	family := nfnetlink.Family(s.Family)
	if s.Type == Ports {
		family = unix.NFPROTO_UNSPEC
	}
	e.Uint8(nl.IPSET_ATTR_FAMILY, family)
}

// Create makes a set, unless it exists with the same parameters.
func (c *Conn) Create(set Set) error {
	revision, err := c.revision(set)
	if err != nil {
		return err
	}
	err = c.call(nl.IPSET_CMD_CREATE, netlink.Acknowledge, set.Name, func(e *netlink.AttributeEncoder) {
		set.encodeType(e)
		e.Uint8(nl.IPSET_ATTR_REVISION, revision)
		nest(e, nl.IPSET_ATTR_DATA, func(e *netlink.AttributeEncoder) {
			if set.Type == Ports {
				e.Uint16(nl.IPSET_ATTR_PORT_FROM|netlink.NetByteOrder, 0)
				e.Uint16(nl.IPSET_ATTR_PORT_TO|netlink.NetByteOrder, 65535)
			} else {
				e.Uint32(nl.IPSET_ATTR_MAXELEM|netlink.NetByteOrder, maxEntries)
			}
		})
	}, nil)
	return failure("creating", set.Name, err)
}

// Destroy removes a set, and succeeds if there is none.
func (c *Conn) Destroy(name string) error {
	if name == "" { // the kernel would destroy every set
		return errors.New("destroying an ipset: no name given")
	}
	err := c.call(nl.IPSET_CMD_DESTROY, netlink.Acknowledge, name, nil, nil)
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

func (c *Conn) edit(command int, set Set, entries []Entry) error {
	for batch := range slices.Chunk(entries, batchSize) {
		err := c.call(command, netlink.Acknowledge, set.Name, func(e *netlink.AttributeEncoder) {
			// The kernel takes a list only together with a line number.
			e.Uint32(nl.IPSET_ATTR_LINENO|netlink.NetByteOrder, 0)
			nest(e, nl.IPSET_ATTR_ADT, func(e *netlink.AttributeEncoder) {
				for _, entry := range batch {
					entry.encode(e, set.Type)
				}
			})
		}, nil)
		if err != nil {
			return err
		}
	}
	return nil
}

// Has reports whether the set exists and holds the entry.
func (c *Conn) Has(set Set, entry Entry) (bool, error) {
	err := c.call(nl.IPSET_CMD_TEST, netlink.Acknowledge, set.Name, func(e *netlink.AttributeEncoder) {
		entry.encode(e, set.Type)
	}, nil)
	// For this command the kernel's "exists" error means that the entry does not.
	if errors.Is(err, unix.Errno(nl.IPSET_ERR_EXIST)) || errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return err == nil, failure("searching", set.Name, err)
}

// List returns a set's entries, or an error that is ErrNoSet.
func (c *Conn) List(name string) (map[Entry]struct{}, error) {
	entries := map[Entry]struct{}{}
	err := c.call(nl.IPSET_CMD_LIST, netlink.Dump, name, nil, func(d *netlink.AttributeDecoder) {
		if d.Type() == nl.IPSET_ATTR_ADT {
			each(d, func(d *netlink.AttributeDecoder) { entries[decodeEntry(d)] = struct{}{} })
		}
	})
	return entries, failure("listing", name, err)
}

func (c *Conn) Names() ([]string, error) {
	const namesOnly = 1 << 1 // IPSET_FLAG_LIST_SETNAME
	var names []string
	request := func(e *netlink.AttributeEncoder) { e.Uint32(nl.IPSET_ATTR_FLAGS|netlink.NetByteOrder, namesOnly) }
	err := c.call(nl.IPSET_CMD_LIST, netlink.Dump, "", request, func(d *netlink.AttributeDecoder) {
		if d.Type() == nl.IPSET_ATTR_SETNAME {
			names = append(names, d.String())
		}
	})
	if err != nil {
		return nil, fmt.Errorf("listing ipsets: %w", err)
	}
	return names, nil
}

// call sends one command, and passes each top-level attribute of the replies to visit, if it is set.
func (c *Conn) call(command int, flags netlink.HeaderFlags, name string, body func(*netlink.AttributeEncoder), visit func(*netlink.AttributeDecoder)) error {
	e := netlink.NewAttributeEncoder()
	e.ByteOrder = binary.BigEndian
	e.Uint8(nl.IPSET_ATTR_PROTOCOL, nl.IPSET_PROTOCOL)
	if name != "" {
		e.String(nl.IPSET_ATTR_SETNAME, name)
	}
	if body != nil {
		body(e)
	}
	attributes, err := e.Encode()
	if err != nil {
		return err
	}
	replies, err := c.socket.Execute(netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(unix.NFNL_SUBSYS_IPSET<<8 | command), Flags: netlink.Request | flags},
		Data:   append(make([]byte, headerLength, headerLength+len(attributes)), attributes...),
	})
	if err != nil || visit == nil {
		return err
	}
	for _, reply := range replies {
		d, err := netlink.NewAttributeDecoder(reply.Data[min(headerLength, len(reply.Data)):])
		if err != nil {
			return err
		}
		d.ByteOrder = binary.BigEndian
		for d.Next() {
			visit(d)
		}
		if err := d.Err(); err != nil {
			return err
		}
	}
	return nil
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
