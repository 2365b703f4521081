package xtables

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// nftConn reads the nft variant's tables over netlink. The iptables programs refuse a
// whole table or chain for one rule that nft made, so they are shown only our own chains.
type nftConn struct{ *nfnetlink.Conn }

func withNFT(family state.Family, f func(nftConn) error) error {
	conn, err := nfnetlink.Open(unix.NFNL_SUBSYS_NFTABLES, nfnetlink.Family(family))
	if err != nil {
		return err
	}
	defer conn.Close()
	return f(nftConn{conn})
}

// generation returns the number that every nf_tables commit raises.
func (c nftConn) generation() (generation uint32, err error) {
	err = c.Get(unix.NFT_MSG_GETGEN, nil, func(a nfnetlink.Attrs) { generation = a.Get(unix.NFTA_GEN_ID).Uint32() })
	return generation, err
}

func (c nftConn) chains() (map[Chain]bool, error) {
	chains := map[Chain]bool{}
	return chains, c.Dump(unix.NFT_MSG_GETCHAIN, nil, func(a nfnetlink.Attrs) {
		if table := Table(a.Get(unix.NFTA_CHAIN_TABLE).Text()); slices.Contains(allTables[:], table) {
			chains[Chain{table, a.Get(unix.NFTA_CHAIN_NAME).Text()}] = true
		}
	})
}

func (c nftConn) has(chain Chain) (bool, error) {
	err := c.Get(unix.NFT_MSG_GETCHAIN, naming(chain, unix.NFTA_CHAIN_NAME), nil)
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return err == nil, err
}

// naming returns the attributes that name a chain. Attribute 1 is the table in every message.
func naming(chain Chain, kind uint16) nfnetlink.Attrs {
	var b nfnetlink.Builder
	b.String(unix.NFTA_TABLE_NAME, string(chain.Table))
	b.String(kind, chain.Name)
	return b.Attrs()
}

// eachRule visits the rules of a chain in order. A chain that does not exist has none.
func (c nftConn) eachRule(chain Chain, visit func(rule nfnetlink.Attrs)) error {
	if err := c.Dump(unix.NFT_MSG_GETRULE, naming(chain, unix.NFTA_RULE_CHAIN), visit); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("reading %s: %w", chain, err)
	}
	return nil
}

// spell returns text that stands for a rule of a chain that is not ours. One of our
// hooks is spelled as iptables would. Any other rule is a hash, and then its jump.
func spell(rule nfnetlink.Attrs) string {
	var hash xxh3.Hasher
	jump, conditional := "", false
	for item := range rule.Get(unix.NFTA_RULE_EXPRESSIONS).Values() {
		name, data := item.Get(unix.NFTA_EXPR_NAME).Text(), item.Get(unix.NFTA_EXPR_DATA)
		switch {
		case name == "counter":
			continue
		case name == "immediate":
			jump = data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT).Get(unix.NFTA_VERDICT_CHAIN).Text()
		case name != "match" || data.Get(unix.NFTA_MATCH_NAME).Text() != "comment":
			conditional = true
		}
		_, _ = hash.Write(item) // cannot fail
	}
	switch {
	case jump == "":
		return fmt.Sprintf("#%x", hash.Sum64())
	case !conditional && hasComment(rule, hookComment):
		return hookRule(jump)
	}
	return fmt.Sprintf("#%x -j %s", hash.Sum64(), jump)
}

// hasComment searches a rule's bytes, since versions of iptables keep a comment in different places.
func hasComment(rule []byte, comment string) bool {
	return bytes.Contains(rule, []byte(comment+"\x00"))
}

// deleteHook deletes the last copies of a hook.
func (c nftConn) deleteHook(hook Hook, copies int) error {
	var handles [][]byte
	err := c.eachRule(hook.From, func(rule nfnetlink.Attrs) {
		if spell(rule) == hook.Rule {
			handles = append(handles, slices.Clone(rule.Get(unix.NFTA_RULE_HANDLE)))
		}
	})
	batch := c.NewBatch()
	for _, handle := range handles[max(len(handles)-copies, 0):] {
		batch.Message(unix.NFT_MSG_DELRULE, 0)
		batch.Append(naming(hook.From, unix.NFTA_RULE_CHAIN))
		batch.Bytes(unix.NFTA_RULE_HANDLE, handle)
	}
	if err = errors.Join(err, batch.Commit()); err != nil {
		return fmt.Errorf("deleting a jump from %s: %w", hook.From, err)
	}
	return nil
}
