package desired

import (
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Stack returns one Service's entries in the view. That of state.Unnamed has Node
// in place of the view's own record.
func (s *Snapshot) Stack(name state.Name) state.Stack {
	stack := s.View.Stack(name)
	if name == state.Unnamed {
		stack[state.Own] = s.Node
	}
	return stack
}

// rememberNode brings Node up to date with the view. A Node that is absent keeps
// all its facts. One that has lost its address in an IP family keeps it until it has a new one.
func (s *Snapshot) rememberNode() {
	records := s.View.Stack(state.Unnamed)
	last, _ := s.Stack(state.Unnamed).Node()
	node, err := records.Node()
	lost := slices.DeleteFunc(slices.Clone(last.Addrs), func(old netip.Addr) bool {
		return slices.ContainsFunc(node.Addrs, func(addr netip.Addr) bool { return state.FamilyOf(addr) == state.FamilyOf(old) })
	})
	switch {
	case records[state.Own] == nil && last.Name != "":
		node, node.Eligible = last, false
	case err == nil && len(lost) > 0:
		node.Addrs = append(node.Addrs, lost...)
	default:
		s.Node = records[state.Own]
		return
	}
	s.Node = state.NewEntry(state.Unnamed, node.Encode(), nil)
}
