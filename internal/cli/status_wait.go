package cli

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/switchyard-proxy/switchyard/internal/cli/reach"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const defaultHealthWait = 5 * time.Minute

func (v *statusVerb) checkWait(command *cobra.Command, args []string) error {
	switch {
	case !command.Flags().Changed("wait"):
		return nil
	case v.wait <= 0:
		return fmt.Errorf("--wait is %s, and must be above zero", v.wait)
	case v.watch:
		return errors.New("--watch never ends, so it cannot go with --wait")
	}
	if len(args) > 0 && v.wait == defaultHealthWait {
		if meant, err := time.ParseDuration(args[0]); err == nil && meant > 0 {
			return fmt.Errorf("%s would be taken for a node's name: write --wait=%[1]s", args[0])
		}
	}
	return nil
}

// awaitHealth asks until the answer is healthy or the time is up, and prints the last answer.
func (v *statusVerb) awaitHealth(ctx context.Context, c call) error {
	v.NeedsFirstSync, v.NeedsLiveAgent = true, v.filter.GetName() != ""
	waiting, cancel := context.WithTimeout(ctx, v.wait)
	defer cancel()
	deadline, _ := waiting.Deadline()
	var (
		answer  *pb.ListNodesResponse
		failure = errors.New("the first try had not ended")
		said    string
	)
	for gap := time.Duration(0); pause.For(waiting, gap); gap = v.interval {
		fleet, err := v.fetch(waiting, c)
		// A request that the deadline cut short says nothing about the fleet.
		if err != nil && (ctx.Err() != nil || time.Until(deadline) < deadlineSlack) {
			break
		}
		var pending, gist string
		switch {
		case status.Code(err) == codes.Unauthenticated || apierrors.IsUnauthorized(err):
			// Waiting does not fix a refused login. It may fix a missing permission, since a new role takes a moment to count.
			return err
		case err != nil:
			pending = withoutAdvice.FindString(advise(err))
			gist = sourcePorts.ReplaceAllString(pending, "")
		case v.Healthy(fleet):
			return v.report(c, fleet)
		default:
			answer, pending = fleet, v.Pending(fleet)
			gist = pending
		}
		failure = err
		if gist != said {
			said = gist
			fmt.Fprintln(c.notes, "Waiting:", pending)
		}
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case answer == nil:
		return fmt.Errorf("no answer in %s: %s", v.wait, advise(failure))
	case failure != nil:
		fmt.Fprintf(c.notes, "Not healthy after %s. The last try failed, so this answer is older.\n", v.wait)
	default:
		fmt.Fprintf(c.notes, "Not healthy after %s.\n", v.wait)
	}
	return v.report(c, answer)
}

// deadlineSlack allows for a replica that meets the deadline a moment before this process does.
const deadlineSlack = 20 * time.Millisecond

// sourcePorts differ each time that the same connection fails.
var sourcePorts = regexp.MustCompile(`:\d+->`)

// withoutAdvice matches an error's first line, and the indented lines that belong to it.
var withoutAdvice = regexp.MustCompile(`^.*(\n .*)*`)

// suggestWait adds a hint to the errors that a control plane gives while it starts.
func suggestWait(err error) error {
	if errors.Is(err, reach.ErrNoPods) || errors.Is(err, reach.ErrNoCA) || errors.Is(err, reach.ErrNoReplica) || status.Code(err) == codes.Unavailable {
		return fmt.Errorf("%s\nIf Switchyard is still starting, pass --wait", advise(err))
	}
	return err
}
