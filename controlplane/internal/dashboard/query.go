package dashboard

import (
	"cmp"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// query is a request's parameters.
type query struct{ url.Values }

// parseQuery refuses what it would otherwise have to ignore: a misspelt filter
// must not pass for one that matches everything.
func parseQuery(raw string, known []string) (query, error) {
	values, err := url.ParseQuery(raw)
	if err != nil {
		return query{}, status.Errorf(codes.InvalidArgument, "reading the query: %v", err)
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if !slices.Contains(known, name) {
			return query{}, status.Errorf(codes.InvalidArgument, "unknown parameter %q: this path takes %s", name, cmp.Or(strings.Join(known, ", "), "none"))
		}
		if name != "state" && len(values[name]) > 1 {
			return query{}, status.Errorf(codes.InvalidArgument, "%s may be given only once", name)
		}
	}
	return query{values}, nil
}

// count reads a size as ListNodes does: 0 or none means the usual one, and one
// that is too large means the most.
func (q query) count(name string, usual, most int) (int, error) {
	n, err := strconv.Atoi(cmp.Or(q.Get(name), "0"))
	if err != nil || n < 0 {
		return 0, status.Errorf(codes.InvalidArgument, "%s is %q, and must be a whole number that is not negative", name, q.Get(name))
	}
	return min(cmp.Or(n, usual), most), nil
}

// states takes both in_sync and NODE_STATE_IN_SYNC.
func (q query) states() (states []pb.NodeState, _ error) {
	const prefix = "NODE_STATE_"
	for _, text := range q.Values["state"] {
		state := pb.NodeState(pb.NodeState_value[prefix+strings.TrimPrefix(strings.ToUpper(text), prefix)])
		if state == pb.NodeState_NODE_STATE_UNSPECIFIED {
			return nil, status.Errorf(codes.InvalidArgument, "state is %q, and must be in_sync, behind, failing, stale, disconnected, no_agent or shadow", text)
		}
		states = append(states, state)
	}
	return states, nil
}

// search is text to look for, whatever its case.
type search string

func (q query) search() search { return search(strings.ToLower(strings.TrimSpace(q.Get("search")))) }

func (s search) findsIn(texts ...string) bool {
	return slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(strings.ToLower(text), string(s)) })
}
