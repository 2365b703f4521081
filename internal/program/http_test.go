package program

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"
)

func TestServeHTTPReturnsOnlyAfterItsHandlers(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	conn, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	fmt.Fprint(conn, "GET / HTTP/1.0\r\n\r\n")
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var ended atomic.Bool
	err = ServeHTTP(ctx, listener, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		stop()
		<-r.Context().Done()
		time.Sleep(50 * time.Millisecond)
		ended.Store(true)
	}))
	if err != nil || !ended.Load() {
		t.Errorf("it returned %v, and the handler had ended: %t", err, ended.Load())
	}
}
