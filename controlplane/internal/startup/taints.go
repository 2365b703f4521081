// Package startup removes the taint that keeps pods off a new node, once that node
// has its rules. It removes one key and adds none, and is the control plane's only
// writer of Nodes.
package startup

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	lookPeriod       = 100 * time.Millisecond
	attemptTimeout   = time.Minute
	patchesPerSecond = 50
	// The pause before a node is tried again doubles between these two.
	minRetry = time.Second
	maxRetry = 30 * time.Second
)

// Taints follows the Nodes that have the taint. Each replica serves those whose agents it has.
type Taints struct {
	key     string
	nodes   coreclient.NodeInterface
	fleet   *fleet.Fleet
	stale   func() bool
	log     *zap.Logger
	patches *rate.Limiter

	mu      sync.Mutex
	tainted map[string]*tainted
}

// tainted is one version of a Node. A change to the Node replaces it, and ends its attempt.
type tainted struct {
	node   *objects.Node
	cancel context.CancelFunc // nil while no attempt is under way
	retry  time.Duration
}

// NewTaints returns a remover of the taints with one key. stale says whether the replica has lost the API server.
func NewTaints(key string, nodes coreclient.NodeInterface, agents *fleet.Fleet, stale func() bool, log *zap.Logger) *Taints {
	return &Taints{
		key: key, nodes: nodes, fleet: agents, stale: stale, log: log,
		patches: rate.NewLimiter(patchesPerSecond, patchesPerSecond), tainted: map[string]*tainted{},
	}
}

// PutNodes takes in changed Nodes, which must have been published. A nil one is gone.
func (t *Taints) PutNodes(changed map[string]*objects.Node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for name, node := range changed {
		if old := t.tainted[name]; old != nil && old.cancel != nil {
			old.cancel()
		}
		delete(t.tainted, name)
		if node != nil && slices.Contains(node.Taints, t.key) {
			t.tainted[name] = &tainted{node: node, retry: minRetry}
		}
	}
}

// Run removes taints until ctx ends.
func (t *Taints) Run(ctx context.Context) {
	var attempts sync.WaitGroup
	defer attempts.Wait()
	for pause.For(ctx, lookPeriod) {
		t.mu.Lock()
		for name, n := range t.tainted {
			if stream, shadow := t.fleet.Stream(name); stream != nil && !shadow && n.cancel == nil && !t.stale() {
				attempting, cancel := context.WithCancel(ctx)
				n.cancel = cancel
				attempts.Go(func() { t.attempt(attempting, n, stream) })
			}
		}
		t.mu.Unlock()
	}
}

func (t *Taints) attempt(ctx context.Context, n *tainted, stream fleet.Stream) {
	limited, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	// A report would not do: it may be from an earlier machine of the same name, or from before the Node was made.
	if _, err := stream.Ask(limited, &pb.Question{}); err == nil {
		t.log.Info("Removing the startup taint", zap.String("node", n.node.Name))
		err = t.remove(limited, n.node)
		// The watch may bring the result, and end this attempt, before the reply comes.
		if pause.For(ctx, n.retry) && err != nil {
			t.log.Warn("Cannot remove the startup taint; trying again", zap.String("node", n.node.Name), zap.Error(err))
		}
		n.retry = min(2*n.retry, maxRetry)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	n.cancel()
	n.cancel = nil
}

// operation is one step of a JSON patch.
type operation struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value string `json:"value,omitempty"`
}

// remove names each taint by its place, and the API server refuses the patch if another taint is there by now.
func (t *Taints) remove(ctx context.Context, node *objects.Node) error {
	var operations []operation
	for i, key := range slices.Backward(node.Taints) {
		if path := fmt.Sprint("/spec/taints/", i); key == t.key {
			operations = append(operations, operation{"test", path + "/key", key}, operation{Op: "remove", Path: path})
		}
	}
	patch, err := json.Marshal(operations)
	if err == nil {
		err = t.patches.Wait(ctx)
	}
	if err == nil {
		_, err = t.nodes.Patch(ctx, node.Name, types.JSONPatchType, patch, metav1.PatchOptions{})
	}
	return err
}
