package xtables

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/pause"
)

// iptables-nft begins a listing again whenever any program commits to any table, so
// beside a busy one a long listing never ends. Chains are therefore listed in batches.
// A batch that is still being interrupted after batchPatience is given up for smaller ones.
const (
	maxBatch      = 256
	batchPatience = time.Second
	// listTimeout bounds each run of a program that lists.
	listTimeout = 2 * time.Minute
)

// unreadable stands for the rules of a chain of ours into which nft has put a rule.
const unreadable Rules = "unreadable\n"

var errInterrupted = errors.New("other programs keep changing nftables")

// List returns the chains that owns accepts, and the jumps to them from others. It does not take the xtables lock.
func (p *Program) List(ctx context.Context, owns func(Chain) bool) (map[Chain]Rules, []Hook, error) {
	found, err := p.list(ctx, owns)
	return found.chains, slices.Collect(maps.Keys(found.hooks)), err
}

// Jumps is List without the chains, which costs far less with the nft variant.
func (p *Program) Jumps(ctx context.Context, owns func(Chain) bool) ([]Hook, error) {
	found, err := p.survey(ctx, owns)
	return slices.Collect(maps.Keys(found.hooks)), err
}

// list reads the chains that owns accepts, and the jumps to them from others.
func (p *Program) list(ctx context.Context, owns func(Chain) bool) (listing, error) {
	found, err := p.survey(ctx, owns)
	if err == nil && p.variant == NFT {
		err = withNFT(p.family, func(c nftConn) error { return p.fill(ctx, c, found.chains) })
	}
	return found, err
}

// listSome is list, for a caller that needs only some chains and hooks. The legacy
// variant copies a whole table for any reading, and only iptables-save does so without the lock.
func (p *Program) listSome(ctx context.Context, owns func(Chain) bool, chains []Chain, hooks []Hook) (listing, error) {
	if p.variant == Legacy {
		return p.list(ctx, owns)
	}
	found := listing{chains: map[Chain]Rules{}, hooks: map[Hook]int{}}
	for _, chain := range chains {
		found.chains[chain] = ""
	}
	return found, withNFT(p.family, func(c nftConn) (err error) {
		for _, hook := range hooks {
			err = errors.Join(err, c.eachRule(hook.From, func(rule nfnetlink.Attrs) { found.addIfHook(hook.From, spell(rule), owns) }))
		}
		return errors.Join(err, p.fill(ctx, c, found.chains))
	})
}

// survey is list, except that with the nft variant it leaves the chains empty.
func (p *Program) survey(ctx context.Context, owns func(Chain) bool) (listing, error) {
	if p.variant == Legacy {
		ctx, cancel := context.WithTimeout(ctx, listTimeout)
		defer cancel()
		saved, err := run(ctx, nil, p.name+"-save") // naming a table would create it
		return parse(saved, owns), err
	}
	found := listing{chains: map[Chain]Rules{}, hooks: map[Hook]int{}}
	return found, withNFT(p.family, func(c nftConn) error {
		chains, err := c.chains()
		for chain := range chains {
			if owns(chain) {
				found.chains[chain] = ""
			} else if err == nil {
				err = c.eachRule(chain, func(rule nfnetlink.Attrs) { found.addIfHook(chain, spell(rule), owns) })
			}
		}
		return err
	})
}

// fill reads the rules of each chain, and leaves out the chains that have gone.
func (p *Program) fill(ctx context.Context, c nftConn, chains map[Chain]Rules) error {
	for size, rest := maxBatch, slices.Collect(maps.Keys(chains)); len(rest) > 0; {
		batch := rest[:min(size, len(rest))]
		printed, err := p.printUnlessInterrupted(ctx, c, batch)
		switch {
		case err == nil:
			maps.Copy(chains, parse(printed, func(Chain) bool { return true }).chains)
			size = min(size+size/8+1, maxBatch)
		case len(batch) > 1 && ctx.Err() == nil:
			size = (len(batch) + 3) / 4
			continue
		default:
			// iptables 1.8.9 gives the same error for a missing chain as for one that nft has written to.
			switch exists, hasErr := c.has(batch[0]); {
			case hasErr != nil || (exists && !madeByNFT(err)):
				return fmt.Errorf("listing %s: %w", batch[0], err)
			case exists:
				chains[batch[0]] = unreadable
			default:
				delete(chains, batch[0])
			}
		}
		rest = rest[len(batch):]
	}
	return nil
}

func (p *Program) printUnlessInterrupted(ctx context.Context, c nftConn, batch []Chain) ([]byte, error) {
	ctx, stop := context.WithCancelCause(ctx)
	watched := make(chan struct{})
	defer func() { stop(nil); <-watched }()
	before, _ := c.generation()
	go func() {
		defer close(watched)
		for len(batch) > 1 && pause.For(ctx, batchPatience) {
			if now, _ := c.generation(); now != before {
				stop(errInterrupted)
			}
		}
	}()
	return p.print(ctx, batch)
}

// print returns some chains as iptables -S does, each table's after a line that names it.
func (p *Program) print(ctx context.Context, chains []Chain) (all []byte, _ error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	for _, table := range allTables {
		var steps []step
		for _, chain := range chains {
			if chain.Table == table {
				steps = append(steps, step{command: "-S " + chain.Name})
			}
		}
		if len(steps) == 0 {
			continue
		}
		printed, err := p.restore(ctx, script(table, steps))
		if err != nil {
			return nil, errors.Join(err, context.Cause(ctx))
		}
		all = append(append(all, "*"+table+"\n"...), printed...)
	}
	return all, nil
}

// rulesOf returns the rules of chains that are not ours, in order. They can be told
// from one another, and jumpTarget can read them, but iptables may not be able to.
func (p *Program) rulesOf(ctx context.Context, chains []Chain) (map[Chain][]string, error) {
	rules := map[Chain][]string{}
	if p.variant == NFT {
		return rules, withNFT(p.family, func(c nftConn) (err error) {
			for _, chain := range chains {
				err = errors.Join(err, c.eachRule(chain, func(rule nfnetlink.Attrs) { rules[chain] = append(rules[chain], spell(rule)) }))
			}
			return err
		})
	}
	printed, err := p.print(ctx, chains)
	for chain, text := range parse(printed, func(Chain) bool { return true }).chains {
		rules[chain] = strings.Split(strings.TrimSuffix(string(text), "\n"), "\n")
	}
	return rules, err
}
