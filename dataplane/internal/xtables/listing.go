package xtables

import (
	"bytes"
	"strings"
)

// listing is one owner's chains and hooks, as the kernel holds them.
type listing struct {
	chains map[Chain]Rules
	hooks  map[Hook]int // how many copies
}

func (l listing) addIfHook(from Chain, rule string, owns func(Chain) bool) {
	if to := jumpTarget(rule); to != "" && owns(Chain{from.Table, to}) {
		l.hooks[Hook{from, rule}]++
	}
}

// parse reads what iptables-save prints, or iptables -S after a line that names the table.
func parse(saved []byte, owns func(Chain) bool) listing {
	found := listing{chains: map[Chain]Rules{}, hooks: map[Hook]int{}}
	var (
		table   Table
		current Chain // iptables-save keeps each chain's rules together
		rules   []byte
	)
	finish := func() {
		if len(rules) > 0 {
			found.chains[current] += Rules(rules)
		}
		rules = rules[:0]
	}
	for line := range bytes.Lines(saved) {
		switch kind, rest := split(line); kind {
		case "*":
			finish()
			table = Table(rest)
		case ":", "-N ":
			name, _, _ := bytes.Cut(rest, []byte(" "))
			if chain := (Chain{table, string(name)}); owns(chain) {
				found.chains[chain] = ""
			}
		case "-A ":
			name, rule, _ := bytes.Cut(rest, []byte(" "))
			if current.Name != string(name) || current.Table != table {
				finish()
				current = Chain{table, string(name)}
			}
			if owns(current) {
				rules = append(append(rules, rule...), '\n')
			} else {
				found.addIfHook(current, string(rule), owns)
			}
		}
	}
	finish()
	return found
}

// split cuts off a prefix that marks a rule, a chain or a table. Other lines give "".
func split(line []byte) (kind string, rest []byte) {
	for _, kind := range [...]string{"-A ", "-N ", ":", "*"} {
		if rest, found := bytes.CutPrefix(line, []byte(kind)); found {
			return kind, bytes.TrimSpace(rest)
		}
	}
	return "", nil
}

// jumpTarget returns the chain that a rule may jump or go to, or "".
func jumpTarget(rule string) string {
	words := strings.Fields(rule)
	if n := len(words); n >= 2 && !strings.HasSuffix(rule, `"`) && (words[n-2] == "-j" || words[n-2] == "-g") {
		return words[n-1]
	}
	return ""
}
