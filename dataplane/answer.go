package dataplane

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// writePatience is how long a reading of the kernel waits for writes that are under way.
const writePatience = 2 * time.Second

// Answer implements stream.Agent.
func (a *agent) Answer(ctx context.Context, question *pb.Question) (*pb.Answer, error) {
	name, answer := state.Name(question.GetService()), &pb.Answer{Id: question.GetId()}
	if !question.GetReadKernel() {
		if err := a.inbox.awaitApplied(ctx); err != nil {
			return nil, err
		}
	} else {
		briefly, cancel := context.WithTimeout(ctx, writePatience)
		defer cancel()
		_ = a.inbox.awaitApplied(briefly)
		answer.Kernel = a.readKernel(ctx, name)
	}
	if _, isolated := a.inbox.report(); isolated[name] != nil {
		answer.Isolated = state.ReportText(isolated[name].Error())
	}
	return answer, nil
}

// awaitApplied returns once all that has been received so far is in the kernel.
func (in *inbox) awaitApplied(ctx context.Context) error {
	in.mu.Lock()
	for target := in.newest.sequence; in.applied().sequence < target || in.failing(); in.mu.Lock() {
		if in.progressed == nil {
			in.progressed = make(chan struct{})
		}
		progressed := in.progressed
		in.mu.Unlock()
		select {
		case <-progressed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	in.mu.Unlock()
	return nil
}

func (in *inbox) failing() bool {
	for _, l := range in.lanes {
		if l.progress.err != nil || l.damaged {
			return true
		}
	}
	return false
}

func (a *agent) readKernel(ctx context.Context, name state.Name) *pb.KernelReading {
	reading := &pb.KernelReading{Mode: string(a.config.Mode), MasqueradeAll: a.config.MasqueradeAll}
	a.inbox.mu.Lock()
	reading.ServiceDigest = a.inbox.view.Stack(name).Digest().Bytes()
	a.inbox.mu.Unlock()
	var errs []error
	for _, s := range a.syncers {
		errs = append(errs, s.between(ctx, func() error {
			if s.node.Pods.Exists() {
				reading.DetectsPods = append(reading.DetectsPods, s.family.String())
			}
			differences, err := s.backend.ReadBack(ctx, backend.Compare)
			for _, d := range differences {
				concerns := d.Service == name || (d.Service == "" && d.Drift != backend.Orphan && s.staged[name] != nil)
				if concerns && len(reading.Differences) < state.MaxFaults {
					reading.Differences = append(reading.Differences, state.ReportText(fmt.Sprintf("%s: %s", s.family, d)))
				}
			}
			return err
		}))
	}
	if err := errors.Join(errs...); err != nil {
		reading.Error = state.ReportText(err.Error())
	}
	return reading
}

// between runs f on the syncer's goroutine, between two syncs.
func (s *syncer) between(ctx context.Context, f func() error) error {
	done := make(chan error)
	select {
	case s.errands <- func() { done <- f() }:
		return <-done
	case <-ctx.Done():
		return errors.New("a write to the kernel is still under way")
	}
}
