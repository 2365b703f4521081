package dashboard

import (
	"context"
	"math"
	"net/http"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	recentEntries = 6
	recentLife    = 3 * time.Second
)

func (a *api) services(r *http.Request, q query) (message, error) {
	size, err := q.count("page_size", 0, math.MaxInt32)
	if err != nil {
		return message{}, err
	}
	page, err := a.inspect.ListServices(r.Context(), &pb.ListServicesRequest{Search: q.Get("search"), PageSize: uint32(size), PageToken: q.Get("page_token")})
	return message{page}, err
}

// explain is for the fleet if the path names no node.
func (a *api) explain(r *http.Request, q query) (message, error) {
	request := &pb.ExplainRequest{Node: r.PathValue("name")}
	switch {
	case len(q.Values) != 1:
		return message{}, status.Error(codes.InvalidArgument, "give either service=NAMESPACE/NAME, pod=NAMESPACE/NAME or address=IP:PORT")
	case q.Has("service"):
		request.Subject = &pb.ExplainRequest_Service{Service: q.Get("service")}
	case q.Has("pod"):
		request.Subject = &pb.ExplainRequest_Pod{Pod: q.Get("pod")}
	default:
		request.Subject = &pb.ExplainRequest_Address{Address: q.Get("address")}
	}
	explanation, err := a.inspect.Explain(r.Context(), request)
	return message{explanation}, err
}

func (a *api) history(r *http.Request, q query) (message, error) {
	limit, err := q.count("limit", 0, math.MaxInt32)
	if err != nil {
		return message{}, err
	}
	request := &pb.HistoryRequest{Service: q.Get("service"), Node: q.Get("node"), Limit: uint32(limit)}
	if q.Has("since") {
		since, err := time.ParseDuration(q.Get("since"))
		if err != nil {
			return message{}, status.Errorf(codes.InvalidArgument, "since is %q, and must be a time such as 10m", q.Get("since"))
		}
		request.Since = durationpb.New(since)
	}
	history, err := a.inspect.History(r.Context(), request)
	return message{history}, err
}

// recent is the history that every open fleet page shows.
func (a *api) recent(r *http.Request, _ query) (message, error) {
	history, err := a.recentHistory.get(r.Context(), recentLife, func(ctx context.Context) (*pb.HistoryResponse, error) {
		return a.inspect.History(ctx, &pb.HistoryRequest{Limit: recentEntries})
	})
	return message{history}, err
}
