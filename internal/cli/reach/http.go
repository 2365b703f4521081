package reach

import (
	"context"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/trust"
)

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// Transport sends each request to a replica's HTTP port, whatever its URL's
// scheme and host, with TLS and the token. After a failure it picks a replica afresh.
func (c *Client) Transport() http.RoundTripper {
	var (
		mu        sync.Mutex
		last      *link
		transport = &http.Transport{}
	)
	transportFor := func(l *link) *http.Transport {
		mu.Lock()
		defer mu.Unlock()
		if l != last {
			transport.CloseIdleConnections()
			last, transport = l, &http.Transport{
				DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
					ctx, cancel := context.WithTimeout(ctx, routeTimeout)
					defer cancel()
					return l.dial(ctx, l.httpPort)
				},
				TLSClientConfig: l.tls, TLSHandshakeTimeout: routeTimeout,
				ResponseHeaderTimeout: 2 * routeTimeout, IdleConnTimeout: time.Minute,
			}
		}
		return transport
	}
	return roundTripper(func(r *http.Request) (*http.Response, error) {
		l, err := c.link(r.Context())
		if err != nil {
			return nil, err
		}
		r = r.Clone(r.Context())
		r.URL.Scheme, r.URL.Host, r.Host = "http", trust.ServerName, ""
		if l.tls != nil {
			token, err := c.token(r.Context())
			if err != nil {
				return nil, err
			}
			r.URL.Scheme = "https"
			r.Header.Set("Authorization", "Bearer "+token)
		}
		response, err := transportFor(l).RoundTrip(r)
		if err != nil && r.Context().Err() == nil {
			c.abandon(l)
		}
		return response, err
	})
}
