package dashboard

import (
	"context"
	"errors"
	"net/http"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	usualServices = 100
	mostServices  = 1000
	// mostAddresses ends a page early. A Service is never split, so the one that
	// passes this bound is still given whole.
	mostAddresses = 20000
)

type snapshotPage struct {
	Summary       message   `json:"summary"`
	Services      []message `json:"services"`
	NextPageToken string    `json:"nextPageToken"`
}

func (a *api) snapshot(r *http.Request, q query) (snapshotPage, error) {
	size, err := q.count("page_size", usualServices, mostServices)
	if err != nil {
		return snapshotPage{}, err
	}
	c := &collector{ctx: r.Context(), after: q.Get("page_token"), search: q.search(), room: size}
	// A view lacks some addresses that lead to a Service, such as an unready pod's.
	if c.search != "" {
		found, err := a.inspect.ListServices(r.Context(), &pb.ListServicesRequest{Search: string(c.search), PageSize: mostServices, PageToken: c.after})
		if err != nil {
			return snapshotPage{}, err
		}
		for _, service := range found.GetServices() {
			c.found = append(c.found, service.GetName())
		}
	}
	err = a.inspect.GetSnapshot(&pb.GetSnapshotRequest{Node: r.PathValue("name"), Namespace: q.Get("namespace"), Service: q.Get("service")}, c)
	if err == nil {
		err = c.keep()
	}
	page := snapshotPage{Summary: message{c.summary}, Services: messages(c.kept)}
	if errors.Is(err, errPageFull) {
		page.NextPageToken, err = c.kept[len(c.kept)-1].GetName(), nil
	}
	return page, err
}

var errPageFull = errors.New("the page is full")

// collector takes the place of GetSnapshot's stream. It joins the parts of each
// Service, and ends the call once it has a page.
type collector struct {
	pb.Inspect_GetSnapshotServer // nil: the call uses only the methods below

	ctx    context.Context
	after  string
	search search
	found  []string // by ListServices, sorted
	room   int      // for Services, each with all its families

	summary   *pb.SnapshotSummary
	current   *pb.ServiceView // more of it may follow
	kept      []*pb.ServiceView
	addresses int
}

func (c *collector) Context() context.Context { return c.ctx }

func (c *collector) Send(response *pb.GetSnapshotResponse) error {
	if c.summary == nil {
		c.summary = response.GetSummary()
	}
	for _, part := range response.GetServices() {
		if part.GetContinued() {
			state.Rejoin(c.current, part)
			continue
		}
		if err := c.keep(); err != nil {
			return err
		}
		c.current = part
	}
	return c.ctx.Err()
}

// keep adds the current Service to the page, if it belongs there.
func (c *collector) keep() error {
	service := c.current
	if service.GetName() <= c.after {
		return nil
	}
	addresses := addressesOf(service)
	if _, found := slices.BinarySearch(c.found, service.GetName()); !found && !c.search.findsIn(service.GetName()) && !c.search.findsIn(addresses...) {
		return nil
	}
	if len(c.kept) == 0 || c.kept[len(c.kept)-1].GetName() != service.GetName() {
		if c.room == 0 || c.addresses >= mostAddresses {
			return errPageFull
		}
		c.room--
	}
	c.kept, c.addresses = append(c.kept, service), c.addresses+len(addresses)
	return nil
}

func addressesOf(service *pb.ServiceView) (addresses []string) {
	for _, port := range service.GetPorts() {
		for _, frontend := range port.GetFrontends() {
			addresses = append(addresses, frontend.GetAddress())
		}
		addresses = append(append(addresses, port.GetClusterEndpoints()...), port.GetLocalEndpoints()...)
	}
	return addresses
}
