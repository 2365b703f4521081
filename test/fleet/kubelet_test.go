//go:build integration

package fleet

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// runKubelet gives the node the one part of a kubelet that the API server needs
// for port-forwarding, and returns the name of a pod whose ports are the replica's.
func (g guarded) runKubelet() (pod string) {
	const port = 10250
	listener, err := g.node.Net.Listen("tcp", g.node.Addr(port).String())
	harness.Must(g.t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(g.forwardPorts)}}
	server.StartTLS()
	g.t.Cleanup(server.Close)

	node := objects.Node(g.node, "")
	node.Status.DaemonEndpoints.KubeletEndpoint.Port = port
	g.Apply(node)
	// A token for a node comes with a pod there.
	_, err = g.API.Token(g.t.Context(), apiserver.TokenRequest{Namespace: systemNamespace, Account: "replica", Node: g.node.Name})
	harness.Must(g.t, err)
	return "replica-" + g.node.Name
}

func (g guarded) forwardPorts(w http.ResponseWriter, r *http.Request) {
	if _, err := httpstream.Handshake(r, w, []string{portforward.PortForwardProtocolV1Name}); err != nil {
		return
	}
	tunnel := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, accepted <-chan struct{}) error {
		go func() {
			<-accepted
			defer stream.Close()
			if stream.Headers().Get(corev1.StreamType) != corev1.StreamTypeData {
				return
			}
			conn, err := net.Dial("tcp", net.JoinHostPort(g.replica.Host.IP[lab.IPv4].String(), stream.Headers().Get(corev1.PortHeader)))
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, stream)
			}()
			_, _ = io.Copy(stream, conn)
		}()
		return nil
	})
	if tunnel != nil {
		<-tunnel.CloseChan()
	}
}
