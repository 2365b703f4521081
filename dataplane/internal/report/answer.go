package report

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// writeTimeout is how long a reading of the kernel waits for writes that are under way.
const writeTimeout = 2 * time.Second

// Answer waits until what has been accepted so far is in the kernel. If the
// question asks for a reading of the kernel, it waits only briefly.
func (r *Reporter) Answer(ctx context.Context, question *pb.Question) (*pb.Answer, error) {
	name, answer := state.Name(question.GetService()), &pb.Answer{Id: question.GetId()}
	if answer.Examination = r.Examiner.Examine(ctx, question); answer.Examination != nil {
		return answer, nil
	}
	if request := question.GetProbe(); request != nil {
		answer.Probe = r.Prober.Probe(ctx, request)
		return answer, nil
	}
	if question.GetReadKernel() {
		briefly, cancel := context.WithTimeout(ctx, writeTimeout)
		defer cancel()
		_ = r.Desired.AwaitApplied(briefly)
		answer.Kernel = r.readKernel(ctx, name)
	} else if err := r.Desired.AwaitApplied(ctx); err != nil {
		return nil, err
	}
	causes := isolated(r.Desired.Status())
	answer.AnyIsolated = len(causes) > 0
	if cause := causes[name]; cause != nil {
		answer.Isolated = state.ReportText(cause.Error())
	}
	return answer, nil
}

func (r *Reporter) readKernel(ctx context.Context, name state.Name) *pb.KernelReading {
	reading := &pb.KernelReading{Mode: r.Mode, MasqueradeAll: r.MasqueradeAll, ServiceDigest: r.Desired.Stack(name).Digest().Bytes()}
	var errs []error
	for _, reconciler := range r.Reconcilers {
		differences, node, err := reconciler.Compare(ctx, name)
		errs = append(errs, err)
		reading.IgnoresExternalIps = reconciler.IgnoreExternalIPs
		if node.Pods.Exists() {
			reading.DetectsPods = append(reading.DetectsPods, reconciler.Family.String())
		}
		for _, d := range differences {
			if len(reading.Differences) < state.MaxFaults {
				reading.Differences = append(reading.Differences, state.ReportText(fmt.Sprintf("%s: %s", reconciler.Family, d)))
			}
		}
	}
	if err := errors.Join(errs...); err != nil {
		reading.Error = state.ReportText(err.Error())
	}
	return reading
}
