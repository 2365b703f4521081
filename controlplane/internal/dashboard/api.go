package dashboard

import (
	"cmp"
	"encoding/json"
	"math"
	"net/http"

	"github.com/klauspost/compress/gzhttp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// APIPrefix is the path under which [API] must be mounted.
const APIPrefix = "/api/v1/"

// largestPage asks ListNodes for as many nodes as it will give.
const largestPage = math.MaxInt32

type api struct {
	inspect       pb.InspectServer
	status        cache[fleetStatus]
	recentHistory cache[pb.HistoryResponse]
}

// API serves Inspect as JSON. It checks no credentials.
func API(inspect pb.InspectServer) http.Handler {
	a, mux := &api{inspect: inspect}, http.NewServeMux()
	mux.Handle("GET "+APIPrefix+"overview", endpoint(a.overview, "search", "state", "limit", "layout"))
	mux.Handle("GET "+APIPrefix+"overview/nodes/{name}", endpoint(a.judgedNode))
	mux.Handle("GET "+APIPrefix+"overview/recent", endpoint(a.recent))
	mux.Handle("GET "+APIPrefix+"nodes", endpoint(a.nodes, "page_size", "page_token", "state", "zone", "name_contains"))
	mux.Handle("GET "+APIPrefix+"nodes/{name}", endpoint(a.node))
	mux.Handle("GET "+APIPrefix+"nodes/{name}/snapshot", endpoint(a.snapshot, "page_size", "page_token", "namespace", "service", "search"))
	mux.Handle("GET "+APIPrefix+"nodes/{name}/explain", endpoint(a.explain, "service", "address", "pod"))
	mux.Handle("GET "+APIPrefix+"explain", endpoint(a.explain, "service", "address", "pod"))
	mux.Handle("GET "+APIPrefix+"services", endpoint(a.services, "search", "page_size", "page_token"))
	mux.Handle("GET "+APIPrefix+"history", endpoint(a.history, "service", "node", "since", "limit"))
	return confine(gzhttp.GzipHandler(mux))
}

// endpoint serves what answer returns as JSON, and its errors as plain text.
func endpoint[T any](answer func(*http.Request, query) (T, error), parameters ...string) http.HandlerFunc {
	encode := func(r *http.Request) ([]byte, error) {
		q, err := parseQuery(r.URL.RawQuery, parameters)
		if err != nil {
			return nil, err
		}
		value, err := answer(r, q)
		if err != nil {
			return nil, err
		}
		return json.Marshal(value)
	}
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		body, err := encode(r)
		if err != nil {
			http.Error(w, status.Convert(err).Message(), cmp.Or(httpStatuses[status.Code(err)], http.StatusInternalServerError))
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(append(body, '\n')) // fails only if the client has left
	}
}

var httpStatuses = map[codes.Code]int{
	codes.InvalidArgument:   http.StatusBadRequest,
	codes.NotFound:          http.StatusNotFound,
	codes.ResourceExhausted: http.StatusTooManyRequests,
	codes.Unavailable:       http.StatusServiceUnavailable,
	codes.DeadlineExceeded:  http.StatusGatewayTimeout,
}

// message is a protocol message in protobuf's JSON form. Zeros and empty lists
// are written out, so that readers need no defaults.
type message struct{ proto.Message }

func (m message) MarshalJSON() ([]byte, error) {
	return protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(m.Message)
}

func messages[M proto.Message](list []M) []message {
	wrapped := make([]message, len(list))
	for i, m := range list {
		wrapped[i] = message{m}
	}
	return wrapped
}

func (a *api) nodes(r *http.Request, q query) (message, error) {
	size, err := q.count("page_size", 0, largestPage)
	if err != nil {
		return message{}, err
	}
	states, err := q.states()
	if err != nil {
		return message{}, err
	}
	page, err := a.inspect.ListNodes(r.Context(), &pb.ListNodesRequest{
		PageSize: uint32(size), PageToken: q.Get("page_token"),
		States: states, Zone: q.Get("zone"), NameContains: q.Get("name_contains"),
	})
	return message{page}, err
}

func (a *api) node(r *http.Request, q query) (message, error) {
	node, err := a.judgedNode(r, q)
	return node.Status, err
}

func (a *api) judgedNode(r *http.Request, _ query) (judged, error) {
	name := r.PathValue("name")
	page, err := a.inspect.ListNodes(r.Context(), &pb.ListNodesRequest{Name: name})
	if err != nil {
		return judged{}, err
	}
	if len(page.GetNodes()) == 0 {
		return judged{}, status.Errorf(codes.NotFound, "the fleet has no node named %q", name)
	}
	return judge(page.GetNodes()[0], page.GetReplicas()), nil
}
