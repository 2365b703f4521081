package auth

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	authenticationclient "k8s.io/client-go/kubernetes/typed/authentication/v1"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"

	"github.com/switchyard-proxy/switchyard/internal/trust"
)

const agentUser = "system:serviceaccount:kube-system:agent"

// identity is what a token stands for.
type identity struct{ user, audience, node string }

// reviewer is the API server's two reviews. Any other call panics.
type reviewer struct {
	kubernetes.Interface
	tokens        map[string]identity
	reviews       atomic.Int32
	down, stalled atomic.Bool
}

type (
	authentication struct {
		authenticationclient.AuthenticationV1Interface
		api *reviewer
	}
	authorization struct {
		authorizationclient.AuthorizationV1Interface
	}
)

func (r *reviewer) AuthenticationV1() authenticationclient.AuthenticationV1Interface {
	return authentication{api: r}
}
func (*reviewer) AuthorizationV1() authorizationclient.AuthorizationV1Interface {
	return authorization{}
}
func (a authentication) TokenReviews() authenticationclient.TokenReviewInterface { return a }
func (a authorization) SubjectAccessReviews() authorizationclient.SubjectAccessReviewInterface {
	return a
}

func (a authentication) Create(ctx context.Context, review *authenticationv1.TokenReview, _ metav1.CreateOptions) (*authenticationv1.TokenReview, error) {
	a.api.reviews.Add(1)
	if a.api.stalled.Load() {
		<-ctx.Done()
		return nil, ctx.Err()
	} else if a.api.down.Load() {
		return nil, errors.New("connection refused")
	}
	// Like a webhook that knows nothing of audiences, this leaves it to the caller to compare them.
	if id, known := a.api.tokens[review.Spec.Token]; known {
		review.Status = authenticationv1.TokenReviewStatus{Authenticated: true, Audiences: []string{id.audience}, User: authenticationv1.UserInfo{
			Username: id.user, Groups: []string{id.user + "s"}, Extra: map[string]authenticationv1.ExtraValue{nodeNameClaim: strings.Fields(id.node)},
		}}
	}
	return review, nil
}

// Create lets the group "operators" inspect, and allows nothing else.
func (authorization) Create(_ context.Context, review *authorizationv1.SubjectAccessReview, _ metav1.CreateOptions) (*authorizationv1.SubjectAccessReview, error) {
	review.Status.Allowed = slices.Contains(review.Spec.Groups, "operators") &&
		*review.Spec.ResourceAttributes == authorizationv1.ResourceAttributes{Group: Group, Resource: "fleet", Verb: "get"}
	return review, nil
}

func newTestGuard(t *testing.T) (*Guard, *reviewer) {
	api := &reviewer{tokens: map[string]identity{
		"agent":     {agentUser, trust.Audience, "node-a"},
		"unbound":   {agentUser, trust.Audience, ""},
		"for-api":   {agentUser, "api", "node-a"},
		"other-pod": {"system:serviceaccount:kube-system:other", trust.Audience, "node-a"},
		"operator":  {"operator", "api", ""},
	}}
	var reviews sync.WaitGroup
	t.Cleanup(reviews.Wait)
	return NewGuard(api, "kube-system/agent", func(task func(context.Context)) { reviews.Go(func() { task(t.Context()) }) }), api
}

func bearer(token string) Caller {
	return Caller{"Bearer " + token, netip.MustParseAddr("192.0.2.1")}
}

func expectAgent(t *testing.T, g *Guard, when string, caller Caller, want codes.Code) {
	t.Helper()
	if node, err := g.Agent(t.Context(), caller); status.Code(err) != want || (node == "node-a") != (want == codes.OK) {
		t.Errorf("%s: got node %q and %v, want %s", when, node, err, want)
	}
}

func jwt(expires time.Time) string {
	return "e30." + base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"exp":%d}`, expires.Unix())) + ".c2ln"
}

func TestOnlyAnAgentsBoundTokenOpensAStream(t *testing.T) {
	g, api := newTestGuard(t)
	long := strings.Repeat("x", maxTokenBytes+1)
	api.tokens[long] = api.tokens["agent"]
	for header, want := range map[string]codes.Code{
		"Bearer agent":     codes.OK,
		"bearer  agent ":   codes.OK,
		"":                 codes.Unauthenticated,
		"Bearer ":          codes.Unauthenticated,
		"Basic agent":      codes.Unauthenticated,
		"Bearer unknown":   codes.Unauthenticated,
		"Bearer for-api":   codes.Unauthenticated,
		"Bearer " + long:   codes.Unauthenticated,
		"Bearer unbound":   codes.PermissionDenied,
		"Bearer other-pod": codes.PermissionDenied,
	} {
		expectAgent(t, g, fmt.Sprintf("%.30q", header), Caller{Authorization: header}, want)
	}
}

func TestOnePermissionDoesNotGiveAnother(t *testing.T) {
	g, _ := newTestGuard(t)
	expectAgent(t, g, "an agent", bearer("agent"), codes.OK)
	for _, c := range []struct {
		token      string
		permission Permission
		want       codes.Code
	}{
		{"operator", Inspect, codes.OK},
		{"operator", Peer, codes.PermissionDenied},
		{"agent", Inspect, codes.PermissionDenied},
		{"unknown", Inspect, codes.Unauthenticated},
	} {
		if err := g.Allow(t.Context(), bearer(c.token), c.permission); status.Code(err) != c.want {
			t.Errorf("%s asking for %s: got %v, want %s", c.token, c.permission, err, c.want)
		}
	}
	expectAgent(t, g, "an operator", bearer("operator"), codes.Unauthenticated)
}

func TestVerdictsAreRememberedForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, api := newTestGuard(t)
		expectAgent(t, g, "at first", bearer("agent"), codes.OK)
		expectAgent(t, g, "before it is issued", bearer("new"), codes.Unauthenticated)
		api.tokens["new"] = api.tokens["agent"]
		delete(api.tokens, "agent")
		expectAgent(t, g, "just issued", bearer("new"), codes.Unauthenticated)
		time.Sleep(refusedFor)
		expectAgent(t, g, "soon after it is issued", bearer("new"), codes.OK)
		expectAgent(t, g, "just revoked", bearer("agent"), codes.OK)
		time.Sleep(allowedFor)
		expectAgent(t, g, "a minute after it is revoked", bearer("agent"), codes.Unauthenticated)
	})
}

func TestAnApprovalOutlastsAnOutageButNotItsToken(t *testing.T) {
	for _, outage := range []string{"down", "stalled"} {
		synctest.Test(t, func(t *testing.T) {
			g, api := newTestGuard(t)
			brief := jwt(time.Now().Add(10 * time.Minute))
			api.tokens[brief] = api.tokens["agent"]
			expectAgent(t, g, "at first", bearer("agent"), codes.OK)
			expectAgent(t, g, "at first", bearer(brief), codes.OK)
			api.down.Store(outage == "down")
			api.stalled.Store(outage == "stalled")
			time.Sleep(5 * time.Minute)
			expectAgent(t, g, outage+", known", bearer(brief), codes.OK)
			expectAgent(t, g, outage+", never seen", bearer("unbound"), codes.Unavailable)
			time.Sleep(5 * time.Minute)
			expectAgent(t, g, outage+", expired", bearer(brief), codes.Unavailable)
			expectAgent(t, g, outage+", with no expiry", bearer("agent"), codes.OK)
			time.Sleep(outageGrace)
			expectAgent(t, g, outage+" for over an hour", bearer("agent"), codes.Unavailable)
		})
	}
}

func TestCallersWithOneTokenShareAReview(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, api := newTestGuard(t)
		api.stalled.Store(true)
		var callers sync.WaitGroup
		for range 10 {
			callers.Go(func() { expectAgent(t, g, "stalled", bearer("agent"), codes.Unavailable) })
		}
		callers.Wait()
		if got := api.reviews.Load(); got != 1 {
			t.Errorf("got %d reviews", got)
		}
	})
}

func TestBadTokensHoldUpOnlyTheirOwnAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, api := newTestGuard(t)
		for i := range refusalBurst {
			expectAgent(t, g, "within the burst", bearer(fmt.Sprint("bad-", i)), codes.Unauthenticated)
		}
		expectAgent(t, g, "past the burst", bearer("bad"), codes.ResourceExhausted)
		if got := api.reviews.Load(); got != refusalBurst {
			t.Errorf("got %d reviews, want %d", got, refusalBurst)
		}
		expectAgent(t, g, "from elsewhere", Caller{"Bearer agent", netip.MustParseAddr("192.0.2.2")}, codes.OK)
		time.Sleep(time.Second)
		expectAgent(t, g, "a second later", bearer("bad"), codes.Unauthenticated)
	})
}

func TestProtectedPagesNeedTLSAndThePermission(t *testing.T) {
	g, api := newTestGuard(t)
	page := g.Protect(Inspect, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "the page") }))
	for _, c := range []struct {
		scheme, token string
		want          int
	}{
		{"https", "operator", http.StatusOK},
		{"http", "operator", http.StatusUnauthorized},
		{"https", "unknown", http.StatusUnauthorized},
		{"https", "agent", http.StatusForbidden},
		{"https", "unbound", http.StatusServiceUnavailable},
	} {
		api.down.Store(c.want == http.StatusServiceUnavailable)
		request, response := httptest.NewRequest(http.MethodGet, c.scheme+"://replica/", nil), httptest.NewRecorder()
		request.Header.Set("Authorization", "Bearer "+c.token)
		page.ServeHTTP(response, request)
		if response.Code != c.want || strings.Contains(response.Body.String(), "the page") != (c.want == http.StatusOK) {
			t.Errorf("%s with %s: got %d %q, want %d", c.scheme, c.token, response.Code, response.Body, c.want)
		}
	}
}

// FuzzAuthorization also covers the reading of a token's expiry, which every review does.
func FuzzAuthorization(f *testing.F) {
	for _, header := range []string{"Bearer agent", "bEARER \tagent", "Basic agent", "Bearer " + jwt(time.Unix(1<<40, 0))} {
		f.Add(header)
	}
	f.Fuzz(func(t *testing.T, header string) {
		g, _ := newTestGuard(t)
		words := strings.Fields(header)
		isAgents := len(words) == 2 && strings.EqualFold(words[0], "bearer") && words[1] == "agent"
		if node, err := g.Agent(t.Context(), Caller{Authorization: header}); err == nil && (!isAgents || node != "node-a") {
			t.Fatalf("admitted as %q", node)
		} else if code := status.Code(err); code != codes.OK && code != codes.Unauthenticated && code != codes.PermissionDenied {
			t.Fatal(err)
		}
	})
}

func TestAWholeFleetWaitsInLineForItsReviews(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const agents = 15_000
		var all sync.WaitGroup
		var refused atomic.Int32
		vs := newVerdicts(func(task func(context.Context)) { all.Go(func() { task(t.Context()) }) })
		for n := range agents {
			all.Go(func() {
				if vs.get(t.Context(), netip.Addr{}, fmt.Sprint(n), "", func(context.Context, string) (verdict, error) {
					time.Sleep(64 * time.Millisecond) // 500 a second
					return verdict{}, nil
				}).refusal != nil {
					refused.Add(1)
				}
			})
		}
		if all.Wait(); refused.Load() > 0 {
			t.Errorf("%d of %d agents were turned away", refused.Load(), agents)
		}
	})
}
