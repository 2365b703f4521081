package desired

import "github.com/switchyard-proxy/switchyard/internal/state"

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
// all its facts. One that has registered again keeps its addresses until it has new ones.
func (s *Snapshot) rememberNode() {
	records := s.View.Stack(state.Unnamed)
	last, _ := s.Stack(state.Unnamed).Node()
	node, err := records.Node()
	switch {
	case records[state.Own] == nil && last.Name != "":
		node, node.Eligible = last, false
	case err == nil && len(node.Addrs) == 0 && len(last.Addrs) > 0:
		node.Addrs = last.Addrs
	default:
		s.Node = records[state.Own]
		return
	}
	s.Node = state.NewEntry(state.Unnamed, node.Encode(), nil)
}
