package auth

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/trust"
)

// Permission is a resource that RBAC rules can grant "get" on, in Group.
type Permission string

// The permissions are only names for RBAC. The API has no such objects.
const (
	// Inspect allows the Inspect service and the dashboard's data.
	Inspect Permission = "fleet"
	// Probe allows having agents open connections to Services.
	Probe Permission = "probes"
	// Peer allows the calls that replicas make to each other.
	Peer Permission = "replicas"
	// watch is decided by the caller's service account, and not by RBAC.
	watch Permission = ""
)

// Group is the API group of permissions.
const Group = "switchyard-proxy.github.io"

const nodeNameClaim = "authentication.kubernetes.io/node-name"

// Caller is what a request shows of its sender.
type Caller struct {
	// Authorization is the header of that name.
	Authorization string
	Addr          netip.Addr
}

// GRPCCaller returns the sender of the call that ctx belongs to.
func GRPCCaller(ctx context.Context) (c Caller) {
	if values := metadata.ValueFromIncomingContext(ctx, "authorization"); len(values) > 0 {
		c.Authorization = values[0]
	}
	if p, ok := peer.FromContext(ctx); ok {
		from, _ := netip.ParseAddrPort(p.Addr.String())
		c.Addr = from.Addr()
	}
	return c
}

// Guard asks the API server about callers. Its errors are gRPC statuses that
// give the reason. A nil *Guard lets everyone do everything.
type Guard struct {
	client       kubernetes.Interface
	agentAccount string
	verdicts     *verdicts
}

// NewGuard returns a guard that takes one service account for agents. It starts
// each review with spawn, because a review may outlive its caller.
func NewGuard(client kubernetes.Interface, agentAccount state.Name, spawn func(func(context.Context))) *Guard {
	namespace, name := agentAccount.Split()
	return &Guard{client: client, agentAccount: "system:serviceaccount:" + namespace + ":" + name, verdicts: newVerdicts(spawn)}
}

// Agent returns the node that an agent's token is bound to, or "" if it may be any.
func (g *Guard) Agent(ctx context.Context, caller Caller) (node string, _ error) {
	return g.check(ctx, caller, watch, g.reviewAgent)
}

// Allow fails unless RBAC gives the caller the permission.
func (g *Guard) Allow(ctx context.Context, caller Caller, permission Permission) error {
	_, err := g.check(ctx, caller, permission, func(ctx context.Context, token string) (verdict, error) {
		return g.reviewAccess(ctx, token, permission)
	})
	return err
}

func (g *Guard) check(ctx context.Context, caller Caller, permission Permission, review review) (node string, _ error) {
	if g == nil {
		return "", nil
	}
	scheme, token, _ := strings.Cut(caller.Authorization, " ")
	if token = strings.TrimSpace(token); token == "" || !strings.EqualFold(scheme, "bearer") {
		return "", status.Error(codes.Unauthenticated, `no token: send the header "authorization: Bearer TOKEN"`)
	}
	v := g.verdicts.get(ctx, caller.Addr, token, permission, review)
	return v.node, v.refusal
}

func (g *Guard) reviewAgent(ctx context.Context, token string) (verdict, error) {
	user, v, err := g.authenticate(ctx, token, trust.Audience)
	switch nodes := user.Extra[nodeNameClaim]; {
	case err != nil || v.refusal != nil:
	case user.Username != g.agentAccount:
		v = refuse(codes.PermissionDenied, "the token is that of %s, and agents run as %s", user.Username, g.agentAccount)
	case len(nodes) != 1 || nodes[0] == "":
		v = refuse(codes.PermissionDenied, "the token names no node: it must be projected into a pod, by Kubernetes 1.30 or newer")
	default:
		v.node = nodes[0]
	}
	return v, err
}

func (g *Guard) reviewAccess(ctx context.Context, token string, permission Permission) (verdict, error) {
	user, v, err := g.authenticate(ctx, token, trust.Audience)
	if err == nil && v.refusal != nil {
		// People's tokens come from their kubeconfig, and are meant for the API server.
		user, v, err = g.authenticate(ctx, token)
	}
	if err != nil || v.refusal != nil {
		return v, err
	}
	spec := authorizationv1.SubjectAccessReviewSpec{
		User: user.Username, UID: user.UID, Groups: user.Groups, Extra: map[string]authorizationv1.ExtraValue{},
		ResourceAttributes: &authorizationv1.ResourceAttributes{Group: Group, Resource: string(permission), Verb: "get"},
	}
	for key, values := range user.Extra {
		spec.Extra[key] = authorizationv1.ExtraValue(values)
	}
	answer, err := g.client.AuthorizationV1().SubjectAccessReviews().Create(ctx, &authorizationv1.SubjectAccessReview{Spec: spec}, metav1.CreateOptions{})
	if err != nil {
		return verdict{}, fmt.Errorf("reviewing access: %w", err)
	}
	if !answer.Status.Allowed {
		return refuse(codes.PermissionDenied, "%s may not get %q in the API group %q", user.Username, permission, Group), nil
	}
	return verdict{}, nil
}

func (g *Guard) authenticate(ctx context.Context, token string, audiences ...string) (authenticationv1.UserInfo, verdict, error) {
	answer, err := g.client.AuthenticationV1().TokenReviews().Create(ctx,
		&authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: audiences}}, metav1.CreateOptions{})
	switch {
	case err != nil:
		return authenticationv1.UserInfo{}, verdict{}, fmt.Errorf("reviewing the token: %w", err)
	case !answer.Status.Authenticated:
		return authenticationv1.UserInfo{}, refuse(codes.Unauthenticated, "the API server rejects the token: %s", answer.Status.Error), nil
	case len(audiences) > 0 && !slices.Contains(answer.Status.Audiences, audiences[0]):
		return authenticationv1.UserInfo{}, refuse(codes.Unauthenticated, "the token's audience is not %q", audiences[0]), nil
	}
	return answer.Status.User, verdict{}, nil
}
