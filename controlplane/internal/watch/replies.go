package watch

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	apiwatch "k8s.io/apimachinery/pkg/watch"
	"k8s.io/utils/ptr"
)

var errMalformed = errors.New("the API server's reply is malformed")

// page is one reply to a request for a list.
type page interface {
	metav1.ListInterface
	runtime.Object
}

// checkPage is needed because client-go returns an empty list and no error for
// {}, for a Status that says Success, and for an object of another kind.
func (r *reflector) checkPage(p page) error {
	switch {
	case !r.hasVersion(p.GetResourceVersion()):
		return fmt.Errorf("%w: it is no list of %s with a resource version", errMalformed, r.resource)
	case p.GetContinue() == "" && ptr.Deref(p.GetRemainingItemCount(), 0) > 0:
		return fmt.Errorf("%w: items remain, and it names no next page", errMalformed)
	}
	return meta.EachListItem(p, func(item runtime.Object) error {
		if o, ok := item.(object); !ok || o.GetName() == "" || !r.hasVersion(o.GetResourceVersion()) {
			return fmt.Errorf("%w: an item lacks its name or resource version", errMalformed)
		}
		return nil
	})
}

// checkEvent returns an event's object. The zero event, which ends a watch, gives io.EOF.
func (r *reflector) checkEvent(event apiwatch.Event) (object, error) {
	o, _ := event.Object.(object)
	switch {
	case event.Type == "":
		return nil, io.EOF
	case event.Type == apiwatch.Error:
		return nil, apierrors.FromObject(event.Object)
	case !r.sink.takes(event.Object):
		return nil, fmt.Errorf("%w: an event holds a %T", errMalformed, event.Object)
	case !r.hasVersion(o.GetResourceVersion()) || (o.GetName() == "" && event.Type != apiwatch.Bookmark):
		return nil, fmt.Errorf("%w: an event's object lacks its name or resource version", errMalformed)
	}
	return o, nil
}

func (r *reflector) hasVersion(version string) bool {
	return r.unversioned || parseVersion(version) != 0
}

var listKinds = map[string]string{
	"services": "ServiceList", "endpointslices": "EndpointSliceList", "nodes": "NodeList", "servicecidrs": "ServiceCIDRList",
}

// CheckJSONLists makes a transport refuse lists that lack their kind or their items.
// Once decoded, those look just like an empty list that came as protobuf.
func CheckJSONLists(next http.RoundTripper) http.RoundTripper { return listChecker{next} }

type listChecker struct{ next http.RoundTripper }

func (c listChecker) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := c.next.RoundTrip(request)
	kind := listKinds[path.Base(request.URL.Path)]
	if err != nil || kind == "" || request.Method != http.MethodGet || request.URL.Query().Has("watch") ||
		response.StatusCode >= http.StatusMultipleChoices || strings.HasPrefix(response.Header.Get("Content-Type"), runtime.ContentTypeProtobuf) {
		return response, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return nil, err
	}
	var list struct {
		Kind  string     `json:"kind"`
		Items []struct{} `json:"items"`
	}
	if json.Unmarshal(body, &list) != nil || list.Kind != kind || list.Items == nil {
		return nil, fmt.Errorf("%w: it is no %s with items, and begins %.60q", errMalformed, kind, body)
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	return response, nil
}

// WrappedRoundTripper lets client-go reach the transport underneath.
func (c listChecker) WrappedRoundTripper() http.RoundTripper { return c.next }
