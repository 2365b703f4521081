package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/internal/cli/reach"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// stragglerTimeout is the time that a replica gets, past the timeout, to say who is late.
	stragglerTimeout = 20 * time.Second
	retryPause       = 500 * time.Millisecond
)

type waitVerb struct {
	timeout        time.Duration
	gone, skipDown bool
}

func (t *Tool) waitCommand() *cobra.Command {
	var v waitVerb
	command := &cobra.Command{
		Use:   "wait (service/NAME | --gone endpoint/IP)",
		Short: "Wait until a Service, as it stands now, is in every node's kernel",
		Long: `Wait until a Service and its EndpointSlices, as they stand now, are in the kernel
of every node that should have an agent. With --gone endpoint/IP, wait until no
node would pick that IP for a new connection.

When the time runs out, it names the nodes that are late and why, and the exit
status is 2. So it is if there is no such Service, unless --gone is given.`,
		Example: `  kubectl rollout status deployment/web && switchyard wait service/web
  kubectl delete service/old && switchyard wait service/old --gone
  switchyard wait --gone endpoint/10.244.1.7 --skip-down`,
		Args: between(1, 1), ValidArgsFunction: t.firstArgument(serviceNames), RunE: t.verb(v.run),
	}
	command.Flags().DurationVar(&v.timeout, "timeout", time.Minute, "How long to wait, up to 1h.")
	command.Flags().BoolVar(&v.gone, "gone", false, "Wait until no node forwards the Service, which has been deleted, or picks the endpoint.")
	command.Flags().BoolVar(&v.skipDown, "skip-down", false, "Leave out the nodes that have no live agent, and count them.")
	return command
}

func (v *waitVerb) run(ctx context.Context, c call) error {
	if v.timeout <= 0 || v.timeout > time.Hour {
		return fmt.Errorf("--timeout is %s, and must be above zero and at most 1h", v.timeout)
	}
	request, err := v.request(c)
	if err != nil {
		return err
	}
	began := time.Now()
	result, err := v.ask(ctx, c, request)
	if err != nil {
		return err
	}
	if err := c.printer.Wait(request, time.Since(began), result); err != nil {
		return err
	}
	// A misspelt name is gone from every node at once, which must not let a deployment go on.
	unexpected := result.GetProxied() == v.gone
	if unexpected && v.gone {
		fmt.Fprintln(c.notes, "The Service still exists: delete it before waiting with --gone.")
	} else if unexpected {
		fmt.Fprintln(c.notes, "Check the name and -n, or pass --gone if that is what you were waiting for.")
	}
	c.badNews = unexpected || !result.GetDone() || result.GetNodes() == 0
	return nil
}

func (v *waitVerb) request(c call) (_ *pb.WaitRequest, err error) {
	request := &pb.WaitRequest{SkipDown: v.skipDown}
	kind, text, hasKind := strings.Cut(c.args[0], "/")
	if !hasKind || !strings.EqualFold(kind, "endpoint") {
		request.Service, err = c.service(c.args[0])
		return request, err
	}
	addr, ok := objects.ParseAddr(text)
	switch {
	case !ok:
		return nil, fmt.Errorf("%q is not an endpoint: write endpoint/IP, with no port", c.args[0])
	case !v.gone:
		return nil, errors.New("an endpoint can only be waited for with --gone; to see a new one in use, wait for its Service")
	}
	request.Endpoint = addr.String()
	return request, nil
}

// ask starts again on another replica if its own is lost. That one reads the
// Service later, which can only add to what is waited for.
func (v *waitVerb) ask(ctx context.Context, c call, request *pb.WaitRequest) (result *pb.WaitResponse, _ error) {
	var deadline time.Time
	for left := v.timeout; ; left = time.Until(deadline) {
		err := c.Inspect(ctx, left+stragglerTimeout, func(ctx context.Context, client pb.InspectClient) (err error) {
			if deadline.IsZero() { // logging in does not count
				deadline = time.Now().Add(v.timeout)
			}
			request.Timeout = durationpb.New(max(time.Until(deadline), time.Millisecond))
			result, err = client.Wait(ctx, request)
			return err
		})
		lost := status.Code(err) == codes.Unavailable || errors.Is(err, reach.ErrNoReplica)
		if !lost || time.Until(deadline) < retryPause || !pause.For(ctx, retryPause) {
			return result, err
		}
	}
}
