package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/google/pprof/profile"
	"golang.org/x/sync/errgroup"
)

// ofHistory matches the stacks that the history causes. Reports are longer for its sake, so all their decoding counts too.
var ofHistory = regexp.MustCompile(`controlplane/internal/history\.|(?s:proto\.Unmarshal.*\(\*session\)\.receive)`)

// profileHistory finds the history's part of the replica's processor time under churn. A run without
// it would not show that, since the replica paces its rounds to use the same time whatever they cost.
func (f *crowd) profileHistory(ctx context.Context) error {
	s := script{Pace: f.churnPace(fleetChurnRate)}
	for range int(fleetChurnRate * f.window.Seconds()) {
		s.Slices = append(s.Slices, f.nextFlip())
	}
	var (
		taken   *profile.Profile
		running errgroup.Group
	)
	running.Go(func() (err error) {
		taken, err = f.profile(ctx, max(f.window, time.Second))
		return err
	})
	_, _, _, err := f.observe(ctx, func() ([]write, error) { return f.perform(ctx, s) })
	if err := errors.Join(err, running.Wait()); err != nil {
		return err
	}
	nanoseconds := map[bool]int64{}
	for _, sample := range taken.Sample {
		var stack strings.Builder
		for _, location := range sample.Location {
			for _, line := range location.Line {
				fmt.Fprintln(&stack, line.Function.Name)
			}
		}
		nanoseconds[ofHistory.MatchString(stack.String())] += sample.Value[1]
	}
	f.figures.set(historyCPU, time.Duration(nanoseconds[true]).Seconds()/float64(len(s.Slices)))
	f.figures.set(otherCPU, time.Duration(nanoseconds[false]).Seconds()/float64(len(s.Slices)))
	return nil
}

func (f *crowd) profile(ctx context.Context, length time.Duration) (*profile.Profile, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprintf("http://%s/debug/pprof/profile?seconds=%.0f", profileAddress, length.Seconds()), nil)
	if err != nil {
		return nil, err
	}
	response, err := (&http.Transport{DialContext: f.replica.Host.Net.Dial, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return profile.Parse(response.Body)
}
