package reach

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/switchyard-proxy/switchyard/internal/trust"
)

const (
	// accountSuffix, after the Service's name, names the service account that
	// lends its identity to those who have no token of their own.
	accountSuffix = "-inspect"
	// probeAccountSuffix names the one that may also probe.
	probeAccountSuffix = "-probe"
	// tokenLifetime is the least that an API server grants.
	tokenLifetime = 10 * time.Minute
)

// ErrNoCA is the cause of the error when the ConfigMap for the CA is still empty.
var ErrNoCA = errors.New("no replica has published its CA yet")

// credentials are the CA that verifies a replica, and the token that the replica is shown.
type credentials struct {
	dialOptions []grpc.DialOption
	tls         *tls.Config // nil with --insecure
}

func (c *Client) credentials(ctx context.Context) (credentials, error) {
	if c.options.Insecure {
		return credentials{dialOptions: trust.InsecureDialOptions()}, nil
	}
	bundle, config, err := c.ca(ctx)
	if err != nil {
		return credentials{}, err
	}
	// Asking now keeps a plugin's prompt, or its failure, out of the race for a replica.
	if _, err := c.token(ctx); err != nil {
		return credentials{}, err
	}
	options, err := trust.DialOptions(bundle, func() (string, error) { return c.token(context.WithoutCancel(ctx)) })
	return credentials{options, config}, err
}

func (c *Client) ca(ctx context.Context) (bundle []byte, _ *tls.Config, err error) {
	if bundle, err = c.bundle(ctx); err != nil {
		return nil, nil, err
	}
	config, err := trust.TLSConfig(bundle)
	if err != nil {
		err = fmt.Errorf("%w: it must be PEM, as in the key %s of the ConfigMap %s%s", err, trust.CAKey, c.options.Service, trust.CASuffix)
	}
	return bundle, config, err
}

func (c *Client) bundle(ctx context.Context) ([]byte, error) {
	if c.options.CAFile != "" {
		bundle, err := os.ReadFile(c.options.CAFile)
		if err != nil {
			return nil, fmt.Errorf("reading --ca-file: %w", err)
		}
		return bundle, nil
	}
	api, err := c.cluster.api()
	if err != nil {
		return nil, err
	}
	namespace, name := c.cluster.service.Split()
	published, err := api.core.ConfigMaps(namespace).Get(ctx, name+trust.CASuffix, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("reading the replicas' CA: %w\nPass it with --ca-file, or pass --insecure if the replicas run with that", err)
	}
	if published.Data[trust.CAKey] == "" {
		return nil, fmt.Errorf("%w in the ConfigMap %s%s\nPass --insecure if the replicas run with that", ErrNoCA, c.options.Service, trust.CASuffix)
	}
	return []byte(published.Data[trust.CAKey]), nil
}

func (c *Client) token(ctx context.Context) (string, error) {
	if c.options.Token != "" {
		return c.options.Token, nil
	}
	api, err := c.cluster.api()
	if err != nil {
		return "", err
	}
	// A replica would take the token for its owner, and not for whom it impersonates.
	// Only the cluster's own CA shows that a replica may see a token of its API server.
	if api.config.Impersonate.UserName == "" && c.options.CAFile == "" {
		if token, err := api.ownToken(ctx); token != "" || err != nil {
			return token, err
		}
	}
	namespace, name := c.cluster.service.Split()
	if c.options.Probe {
		return c.cluster.issued.get(ctx, api, namespace, name+probeAccountSuffix)
	}
	return c.cluster.issued.get(ctx, api, namespace, name+accountSuffix)
}

// ownToken returns the bearer token that client-go would send, or "" for none.
// Files, exec plugins and auth providers show theirs only on a request, so it
// makes one that goes nowhere.
func (a *api) ownToken(ctx context.Context) (token string, _ error) {
	transport, err := rest.HTTPWrappersForConfig(a.config, roundTripper(func(r *http.Request) (*http.Response, error) {
		if value, isBearer := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); isBearer {
			token = value
		}
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
	}))
	if err != nil {
		return "", fmt.Errorf("using the kubeconfig: %w", err)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "/", nil)
	if err != nil {
		return "", err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return "", fmt.Errorf("getting the kubeconfig's token: %w", err)
	}
	return token, response.Body.Close()
}

// issuedToken is a service account's token, which is replaced at half its age.
type issuedToken struct {
	mu      sync.Mutex
	token   string
	renewAt time.Time
}

func (t *issuedToken) get(ctx context.Context, api *api, namespace, account string) (string, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if time.Now().Before(t.renewAt) {
		return t.token, nil
	}
	issued, err := api.core.ServiceAccounts(namespace).CreateToken(ctx, account, &authenticationv1.TokenRequest{
		Spec: authenticationv1.TokenRequestSpec{Audiences: []string{trust.Audience}, ExpirationSeconds: new(int64(tokenLifetime.Seconds()))},
	}, metav1.CreateOptions{})
	if err != nil {
		return "", fmt.Errorf("the kubeconfig holds no token that may be shown, and none was issued for the service account %s/%s: %w\nPass one with --token", namespace, account, err)
	}
	// Without its monotonic reading, the time also passes while a laptop sleeps.
	t.token, t.renewAt = issued.Status.Token, time.Now().Add(tokenLifetime/2).Round(0)
	return t.token, nil
}
