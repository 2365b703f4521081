//go:build integration

package dashboard

import (
	"fmt"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestThePageSaysWhenManyServicesLoseTheirEndpoints(t *testing.T) {
	c, b := newCluster(t, 1), newBrowser(t)
	var services, slices []objects.Object
	for i := range 30 {
		service := objects.NewService(fmt.Sprint("shop-", i))
		service.Spec.Selector = map[string]string{"app": service.Name}
		services, slices = append(services, service), append(slices, service.Slices("main", endpoints(i, 1)...)...)
	}
	b.open(c.replicas[0].url)
	b.shows("#verdict h1", "Needs attention: 1 of 1 node")
	before := evaluate[string](b, `document.querySelector("#verdict p").textContent`)
	harness.Must(t, c.store.Apply(t.Context(), append(services, slices...)...))
	await(b, fmt.Sprintf(`document.querySelector("#verdict p").textContent === %q`, before), false)

	harness.Must(t, c.store.Delete(t.Context(), slices...))
	await(b, `/^Needs attention: 30 Services without endpoints/.test(document.querySelector("#verdict h1").textContent)`, true)
	await(b, `/default\/shop-0.*would be held.*slices of default\/shop-0 have vanished/.test(document.querySelector("#guard").textContent)`, true)
	b.photograph("guard")

	harness.Must(t, c.store.Apply(t.Context(), slices...))
	await(b, `document.querySelector("#guard-card").checkVisibility()`, false)
}
