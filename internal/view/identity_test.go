package view

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

func TestTheIdentityIsAlwaysTheOldestServices(t *testing.T) {
	random, v := rand.New(rand.NewPCG(1, 0)), New(Options{Identify: true})
	all := map[state.Name]*objects.Service{}
	var published state.Stack
	for step := range 1000 {
		name := state.Name(fmt.Sprint("a/", random.IntN(8)))
		all[name] = &objects.Service{Name: name, UID: types.UID(fmt.Sprint(step)), Created: random.Int64N(5)}
		if step == 0 || random.IntN(2) == 0 {
			delete(all, name)
		}
		for _, edit := range v.Apply(objects.Batch{Services: map[state.Name]*objects.Service{name: all[name]}}).Edits {
			if edit.Name == state.Unnamed {
				published[state.Cluster] = edit.Entry
			}
		}
		var want []string
		for _, s := range slices.SortedFunc(maps.Values(all), olderFirst)[:min(len(all), identityServices)] {
			want = append(want, string(s.UID))
		}
		if got := published.Identity(); got == nil || !slices.Equal(got.GetServiceUids(), want) {
			t.Fatalf("step %d: the identity is %v, want %v", step, got, want)
		}
	}
}
