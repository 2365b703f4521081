package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/utils/ptr"

	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// write is one change to a slice.
type write struct {
	Began   time.Time
	Version uint64
}

func update(ctx context.Context, client kubernetes.Interface, slice *discoveryv1.EndpointSlice) (write, error) {
	began := time.Now()
	stored, err := client.DiscoveryV1().EndpointSlices(slice.Namespace).Update(ctx, slice, metav1.UpdateOptions{})
	if err != nil {
		return write{}, err
	}
	version, err := strconv.ParseUint(stored.ResourceVersion, 10, 64)
	return write{began, version}, err
}

func (c *testbed) update(ctx context.Context, slice *discoveryv1.EndpointSlice) (write, error) {
	return update(ctx, c.api.Client, slice)
}

// flip turns a slice's first endpoint from ready to unready, or back.
func flip(slice *discoveryv1.EndpointSlice) *discoveryv1.EndpointSlice {
	conditions := &slice.Endpoints[0].Conditions
	conditions.Ready = new(!ptr.Deref(conditions.Ready, true))
	conditions.Serving = conditions.Ready
	return slice.DeepCopy()
}

// nextFlip flips each slice of the workload in turn.
func (c *testbed) nextFlip() *discoveryv1.EndpointSlice {
	slice := flip(c.churnable[0])
	c.flipped[c.churnable[0]] = !c.flipped[c.churnable[0]]
	c.churnable = append(c.churnable[1:], c.churnable[0])
	return slice
}

// unflip puts the workload back as it was, so that whatever is measured next gets the same objects.
func (c *testbed) unflip(ctx context.Context) error {
	var restored []objects.Object
	for slice, flipped := range c.flipped {
		if flipped {
			restored = append(restored, flip(slice))
		}
	}
	clear(c.flipped)
	err := c.api.Apply(ctx, restored...)
	for _, t := range c.toggles {
		if t.at != 0 {
			err = errors.Join(err, t.change(ctx, c.api))
		}
	}
	return err
}

// pace is how quickly writes are made.
type pace struct {
	PerSecond rate.Limit
	AtOnce    int
}

// churnPace keeps one slice's writes in order: it comes up again only after all the others.
func (c *testbed) churnPace(perSecond rate.Limit) pace {
	return pace{perSecond, max(1, min(32, len(c.churnable)/2))}
}

// writeAll writes what next returns, until that is nil.
func (p pace) writeAll(ctx context.Context, client kubernetes.Interface, next func() *discoveryv1.EndpointSlice) (writes []write, _ error) {
	var (
		mu      sync.Mutex
		writers errgroup.Group
	)
	writers.SetLimit(p.AtOnce)
	for limiter := rate.NewLimiter(p.PerSecond, 5); limiter.Wait(ctx) == nil; {
		slice := next()
		if slice == nil {
			break
		}
		writers.Go(func() error {
			w, err := update(ctx, client, slice)
			mu.Lock()
			defer mu.Unlock()
			writes = append(writes, w)
			return err
		})
	}
	err := writers.Wait()
	return writes, err
}

// churn changes other Services at a steady rate, until the function that it returns is
// called. Every other change flips an endpoint of the workload, and the rest are of each kind in turn.
func (c *testbed) churn(ctx context.Context, perSecond rate.Limit) (stop func() (changes int, _ error)) {
	var writer errgroup.Group
	going, cancel := context.WithCancel(ctx)
	changes := 0
	writer.Go(func() (err error) {
		for limiter := rate.NewLimiter(perSecond, 1); err == nil && limiter.Wait(going) == nil; changes++ {
			if changes%2 == 0 {
				_, err = c.update(ctx, c.nextFlip())
			} else {
				err = c.toggles[changes/2%len(c.toggles)].change(ctx, c.api)
			}
		}
		return err
	})
	return func() (int, error) {
		cancel()
		err := writer.Wait()
		return changes, err
	}
}

// script is writes for another process to make.
type script struct {
	Pace   pace
	Slices []*discoveryv1.EndpointSlice
}

// perform runs a script in a process of its own. In this one, each write would
// queue behind thousands of simulated agents, and that would count as propagation.
func (c *testbed) perform(ctx context.Context, s script) (writes []write, _ error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	input, err := json.Marshal(s)
	if err != nil {
		return nil, err
	}
	writer := exec.CommandContext(ctx, self, "perform", c.api.Kubeconfig)
	writer.Stdin, writer.Stderr = bytes.NewReader(input), os.Stderr
	output, err := writer.Output()
	if err != nil {
		return nil, fmt.Errorf("writing slices: %w", err)
	}
	err = json.Unmarshal(output, &writes)
	return writes, err
}

func performCommand() *cobra.Command {
	return &cobra.Command{
		Use: "perform KUBECONFIG", Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			var s script
			if err := json.NewDecoder(os.Stdin).Decode(&s); err != nil {
				return err
			}
			config, err := clientcmd.BuildConfigFromFlags("", args[0])
			if err != nil {
				return err
			}
			config.QPS, config.ContentType = -1, runtime.ContentTypeProtobuf
			client, err := kubernetes.NewForConfig(config)
			if err != nil {
				return err
			}
			writes, err := s.Pace.writeAll(command.Context(), client, func() (next *discoveryv1.EndpointSlice) {
				if len(s.Slices) > 0 {
					next, s.Slices = s.Slices[0], s.Slices[1:]
				}
				return next
			})
			if err != nil {
				return err
			}
			return json.NewEncoder(os.Stdout).Encode(writes)
		},
	}
}
