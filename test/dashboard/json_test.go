//go:build integration

package dashboard

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

var client = &http.Client{Timeout: lab.WaitTimeout}

// get decodes the answer into value, unless that is nil.
func (r *replica) get(path string, value any) error {
	response, err := client.Get(r.url + path)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	switch {
	case response.StatusCode != http.StatusOK:
		return fmt.Errorf("%d %s", response.StatusCode, body)
	case err != nil || value == nil:
		return err
	}
	return json.Unmarshal(body, value)
}

// manyServices are in both families, and sort after checkout.
func manyServices(count int) (all []objects.Object) {
	for n := range count {
		all = append(all, objects.NewService(fmt.Sprintf("shop-%02d", n)).Backed(endpoints(1000+10*n, 1+n%10)...)...)
	}
	return all
}

type listing struct {
	Nodes    []struct{ Name string }
	Services []struct {
		Name  string
		Ports []struct{ ClusterEndpoints []string }
	}
	NextPageToken string
}

// pages returns the names on each page, without namespaces.
func (r *replica) pages(path string) (pages []string, _ error) {
	for token, more := "", true; more; more = token != "" {
		var page listing
		if err := r.get(path+"&page_token="+url.QueryEscape(token), &page); err != nil {
			return nil, err
		}
		var names []string
		for _, node := range page.Nodes {
			names = append(names, node.Name)
		}
		for _, service := range page.Services {
			_, name, _ := strings.Cut(service.Name, "/")
			names = append(names, name)
		}
		pages, token = append(pages, strings.Join(names, " ")), page.NextPageToken
	}
	return pages, nil
}

func TestJSON(t *testing.T) {
	const hugeSize = 21000 // over several messages, and over a page's bound
	huge, all := objects.NewService("huge").Families(lab.IPv4), manyServices(2)
	for n := 0; n < hugeSize; n += 1000 {
		all = append(all, huge.Slice(fmt.Sprint(n), lab.IPv4, endpoints(2000+n, 1000)...))
	}
	c := newCluster(t, 5, append(all, huge)...)
	c.startAgents(4)
	c.agent(1).Set(simulated.Condition{Error: writeError})
	r, snapshot := c.replicas[0], "/api/v1/nodes/worker-00000/snapshot?"

	t.Run("filters and pages", func(t *testing.T) {
		for path, want := range map[string][]string{
			"/api/v1/nodes?page_size=3":                    {"worker-00000 worker-00001 worker-00002", "worker-00003 worker-00004"},
			"/api/v1/nodes?state=failing&state=no_agent":   {"worker-00001 worker-00004"},
			"/api/v1/nodes?state=in_sync&zone=" + zones[0]: {"worker-00000 worker-00003"},
			"/api/v1/nodes?name_contains=02":               {"worker-00002"},
			snapshot:                                       {"checkout huge", "shop-00 shop-00 shop-01 shop-01"},
			snapshot + "page_size=1":                       {"checkout", "huge", "shop-00 shop-00", "shop-01 shop-01"},
			snapshot + "service=shop-01":                   {"shop-01 shop-01"},
			snapshot + "namespace=none":                    {""},
			snapshot + "search=10.244.3.242:":              {"shop-01"},
			snapshot + "search=10.244.0.4":                 {"checkout"}, // it is not ready
			"/api/v1/services?page_size=3":                 {"checkout huge shop-00", "shop-01"},
			"/api/v1/services?search=SHOP":                 {"shop-00 shop-01"},
		} {
			eventually(t, func() error {
				got, err := r.pages(path)
				if diff := cmp.Diff(want, got); err == nil && diff != "" {
					err = fmt.Errorf("%s (-want +got):\n%s", path, diff)
				}
				return err
			})
		}
	})

	t.Run("a huge Service comes whole", func(t *testing.T) {
		var page listing
		harness.Must(t, r.get(snapshot+"service=huge", &page))
		if len(page.Services) != 1 || len(page.Services[0].Ports) != 1 {
			t.Fatalf("got %d Services, want one with one port", len(page.Services))
		}
		listed, distinct := page.Services[0].Ports[0].ClusterEndpoints, map[string]bool{}
		for _, endpoint := range listed {
			distinct[endpoint] = true
		}
		if len(listed) != hugeSize || len(distinct) != hugeSize {
			t.Errorf("got %d endpoints, %d of them distinct, want %d", len(listed), len(distinct), hugeSize)
		}
	})

	t.Run("the overview repeats names only when they change", func(t *testing.T) {
		type overview struct {
			Layout, States string
			Zones          []struct{ Nodes []string }
		}
		var first, second overview
		harness.Must(t, r.get("/api/v1/overview", &first))
		harness.Must(t, r.get("/api/v1/overview?layout="+first.Layout, &second))
		if len(first.Zones) != 3 || second.Zones != nil || len(second.States) != 5 {
			t.Errorf("got %+v and then %+v", first, second)
		}
		newcomer := simulated.Start(t.Context(), simulated.Options{Node: "newcomer", Replicas: []string{r.address}})
		defer newcomer.Stop()
		eventually(t, func() error {
			var third overview
			err := r.get("/api/v1/overview?layout="+first.Layout, &third)
			if err == nil && (len(third.Zones) != 4 || third.Zones[0].Nodes[0] != "newcomer") {
				err = fmt.Errorf("got %+v", third)
			}
			return err
		})
	})

	t.Run("answers are compressed", func(t *testing.T) {
		response, err := client.Get(r.url + snapshot)
		harness.Must(t, err)
		defer response.Body.Close()
		if !response.Uncompressed {
			t.Error("the answer did not come gzipped")
		}
	})

	t.Run("errors name their cause", func(t *testing.T) {
		for path, want := range map[string]string{
			"nodes?state=happy":                      `400 state is "happy"`,
			"nodes?page_size=-1":                     `400 page_size is "-1"`,
			"nodes?zones=a":                          `400 unknown parameter "zones"`,
			"nodes?zone=a&zone=b":                    "400 zone may be given only once",
			"nodes?zone=%zz":                         "400 reading the query",
			"overview?limit=many":                    `400 limit is "many"`,
			"history?since=today":                    `400 since is "today"`,
			"history?service=web":                    `400 service is "web"`,
			"explain?pod=a/b":                        `404 no proxied Service's slices have the pod "a/b"`,
			"nodes/nobody":                           `404 the fleet has no node named "nobody"`,
			"nodes/worker-00000/explain":             "400 give either service",
			"nodes/worker-00000/explain?address=x":   `400 "x" is neither`,
			"nodes/worker-00000/explain?service=a/b": `404 the Service "a/b" does not exist`,
		} {
			if err := r.get("/api/v1/"+path, nil); err == nil || !strings.HasPrefix(err.Error(), want) {
				t.Errorf("%s: got %v, want %s", path, err, want)
			}
		}
	})
}
