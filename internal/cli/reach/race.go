package reach

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
)

const (
	// headStart is how long a route has to itself before the next is tried as
	// well. From outside a cluster, direct routes tend to fail by silence.
	headStart = 250 * time.Millisecond
	// routeTimeout is how long a route gets in all.
	routeTimeout = 15 * time.Second
	// secondBestTimeout is how long a replica that answers, but is not serving
	// a current view, waits for a better one to turn up.
	secondBestTimeout = 2 * time.Second
)

// ErrNoReplica is the cause of the error when every route has failed.
var ErrNoReplica = errors.New("no replica answers")

// link is a route over which a replica has answered.
type link struct {
	route
	conn    *grpc.ClientConn
	tls     *tls.Config
	serving bool
	silent  atomic.Bool // it has stopped answering since
}

// close does nothing if l is nil.
func (l *link) close() {
	if l != nil {
		_ = l.conn.Close()
	}
}

// race returns a link to the first replica that says it is serving, or failing
// that to one that answers at all.
func race(ctx context.Context, routes []route, with credentials) (best *link, _ error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type outcome struct {
		link *link
		err  error
	}
	var (
		outcomes = make(chan outcome)
		next     = time.NewTimer(0)
		started  int
		giveUp   <-chan time.Time
		failures []string
	)
	for ended := 0; ended < len(routes) && (best == nil || !best.serving); {
		select {
		case <-next.C:
			if started == len(routes) {
				continue
			}
			go func(r route) {
				l, err := r.try(ctx, with)
				select {
				case outcomes <- outcome{l, err}:
				case <-ctx.Done():
					l.close()
				}
			}(routes[started])
			started++
			next.Reset(headStart)
		case o := <-outcomes:
			ended++
			next.Reset(0)
			switch {
			case o.err != nil:
				failures = append(failures, o.err.Error())
			case best == nil || o.link.serving:
				best.close()
				best, giveUp = o.link, time.After(secondBestTimeout)
			default:
				o.link.close()
			}
		case <-giveUp:
			return best, nil
		case <-ctx.Done():
			best.close()
			return nil, ctx.Err()
		}
	}
	if best != nil {
		return best, nil
	}
	slices.Sort(failures)
	return nil, fmt.Errorf("%w:\n  %s", ErrNoReplica, strings.Join(failures, "\n  "))
}

// try asks for the replica's health, since a frozen one still accepts connections.
func (r route) try(ctx context.Context, with credentials) (*link, error) {
	ctx, cancel := context.WithTimeout(ctx, routeTimeout)
	defer cancel()
	var dialFailure atomic.Pointer[error] // gRPC buries it in quotes
	conn, err := grpc.NewClient("passthrough:///replica", append(slices.Clone(with.dialOptions),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			conn, err := r.dial(ctx, r.grpcPort)
			if err != nil {
				dialFailure.Store(&err)
			}
			return conn, err
		}))...)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", r.name, err)
	}
	health, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{})
	if err == nil {
		return &link{route: r, conn: conn, tls: with.tls, serving: health.GetStatus() == healthpb.HealthCheckResponse_SERVING}, nil
	}
	_ = conn.Close()
	if failure := dialFailure.Load(); failure != nil {
		if op, ok := errors.AsType[*net.OpError](*failure); ok && !r.forwarded {
			return nil, fmt.Errorf("%s: %w", r.name, op.Err)
		}
		return nil, fmt.Errorf("%s: %w", r.name, *failure)
	}
	return nil, fmt.Errorf("%s: %s", r.name, diagnose(status.Convert(err), with.tls != nil))
}

// diagnose names the usual causes of a failed handshake, which gRPC gives only as text.
func diagnose(failure *status.Status, secure bool) string {
	switch text := failure.Message(); {
	case failure.Code() == codes.DeadlineExceeded:
		return fmt.Sprint("no answer in ", routeTimeout)
	case strings.Contains(text, "does not look like a TLS handshake"):
		return "it does not speak TLS: pass --insecure if it runs with that"
	case strings.Contains(text, "unknown authority"):
		return "another CA signed its certificate: check --ca-file, or that the kubeconfig's context is this replica's cluster"
	case !secure:
		return text + " (if it speaks TLS, leave out --insecure)"
	default:
		return text
	}
}
