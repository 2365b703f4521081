package auth

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Protect serves only those who have the permission, and only over TLS.
func (g *Guard) Protect(permission Permission, handler http.Handler) http.Handler {
	if g == nil {
		return handler
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.TLS == nil {
			http.Error(w, "use https:// on this same port, with a bearer token, or run `switchyard dashboard`", http.StatusUnauthorized)
			return
		}
		from, _ := netip.ParseAddrPort(r.RemoteAddr)
		err := g.Allow(r.Context(), Caller{r.Header.Get("Authorization"), from.Addr()}, permission)
		if err == nil {
			handler.ServeHTTP(w, r)
			return
		}
		code := map[codes.Code]int{
			codes.Unauthenticated: http.StatusUnauthorized, codes.PermissionDenied: http.StatusForbidden, codes.ResourceExhausted: http.StatusTooManyRequests,
		}[status.Code(err)]
		http.Error(w, status.Convert(err).Message(), cmp.Or(code, http.StatusServiceUnavailable))
	})
}

// EitherListener accepts both TLS and plain connections. Probes and scrapers
// then need no CA, and tokens need never travel in the clear.
func EitherListener(inner net.Listener, config *tls.Config) net.Listener {
	open, end := context.WithCancelCause(context.Background())
	l := &eitherListener{Listener: inner, sorted: make(chan net.Conn), open: open}
	l.running.Go(func() {
		for open.Err() == nil {
			conn, err := inner.Accept()
			if temporary, ok := err.(interface{ Temporary() bool }); ok && temporary.Temporary() {
				time.Sleep(100 * time.Millisecond)
			} else if err != nil {
				end(err)
			} else {
				l.running.Go(func() { l.sort(conn, config) })
			}
		}
	})
	return l
}

type eitherListener struct {
	net.Listener
	sorted  chan net.Conn
	open    context.Context // ends with the inner listener's error
	running sync.WaitGroup
}

// Close also closes the connections that have sent nothing yet.
func (l *eitherListener) Close() error {
	defer l.running.Wait()
	return l.Listener.Close()
}

func (l *eitherListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.sorted:
		return conn, nil
	case <-l.open.Done():
		return nil, context.Cause(l.open)
	}
}

func (l *eitherListener) sort(conn net.Conn, config *tls.Config) {
	const handshakeRecord = 0x16 // no HTTP method starts with it
	reader := bufio.NewReaderSize(conn, 16)
	_ = conn.SetReadDeadline(time.Now().Add(10 * time.Second))
	keep := context.AfterFunc(l.open, func() { _ = conn.Close() })
	first, err := reader.Peek(1)
	if !keep() || err != nil || conn.SetReadDeadline(time.Time{}) != nil {
		_ = conn.Close()
		return
	}
	if conn = (peekedConn{conn, reader}); first[0] == handshakeRecord {
		conn = tls.Server(conn, config)
	}
	select {
	case l.sorted <- conn:
	case <-l.open.Done():
		_ = conn.Close()
	}
}

type peekedConn struct {
	net.Conn
	reader *bufio.Reader
}

func (c peekedConn) Read(p []byte) (int, error) { return c.reader.Read(p) }
