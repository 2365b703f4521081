package cli

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"os"
	"os/exec"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/switchyard-proxy/switchyard/internal/cli/bundle"
	"github.com/switchyard-proxy/switchyard/internal/cli/reach"
	"github.com/switchyard-proxy/switchyard/internal/program"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

type dashboardVerb struct {
	listen string
	open   bool
}

func (t *Tool) dashboardCommand() *cobra.Command {
	var v dashboardVerb
	command := &cobra.Command{
		Use:   "dashboard",
		Short: "Open the dashboard in a browser",
		Long: `Serve the dashboard on this machine's loopback until interrupted, adding TLS and
your token to each request. Every user of this machine can read it meanwhile.`,
		Args: between(0, 0), ValidArgsFunction: cobra.NoFileCompletions, RunE: t.verb(v.run),
	}
	flags := command.Flags()
	flags.StringVar(&v.listen, "listen", "127.0.0.1:0", "The loopback address to serve on; port 0 picks a free one.")
	flags.BoolVar(&v.open, "open", true, "Open a browser, if this is a terminal on a desktop.")
	flags.Uint16Var(&t.options.HTTPPort, "http-port", reach.DefaultHTTPPort, "The HTTP port of the replicas in --control-plane.")
	return command
}

func (v *dashboardVerb) run(ctx context.Context, c call) error {
	if address, err := netip.ParseAddrPort(v.listen); err != nil || !address.Addr().IsLoopback() {
		return fmt.Errorf("--listen is %q, and must be a loopback IP and a port, such as 127.0.0.1:8001: whoever reaches it uses your token", v.listen)
	}
	// A refusal is easier to read here than in a browser.
	if err := c.Inspect(ctx, callTimeout, func(ctx context.Context, client pb.InspectClient) error {
		_, err := client.ListNodes(ctx, &pb.ListNodesRequest{PageSize: 1})
		return err
	}); err != nil {
		return err
	}
	transport := c.Transport()
	if err := bundle.Get(ctx, transport, "http://replica/api/v1/nodes?page_size=1", io.Discard); err != nil {
		return fmt.Errorf("the replica answers over gRPC, and its dashboard does not: %s\n%s", advise(err), httpPortAdvice(c.options))
	}
	listener, err := net.Listen("tcp", v.listen)
	if err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	address := "http://" + listener.Addr().String() + "/"
	fmt.Fprintln(c.printer.Out, address)
	fmt.Fprintln(c.notes, "The dashboard is at that address until you press Ctrl-C.")
	if v.open && isTerminal(c.printer.Out) {
		openBrowser(address)
	}
	return program.ServeHTTP(ctx, listener, relay(transport))
}

func httpPortAdvice(options reach.Options) string {
	if len(options.Addresses) == 0 {
		return "See that the port named http of the replicas' Service is their --http-listen, and that no firewall blocks it"
	}
	return fmt.Sprintf("--http-port is %d, and must be the port of the replicas' --http-listen", options.HTTPPort)
}

// relay passes a browser's reads on to a replica.
func relay(transport http.RoundTripper) http.Handler {
	proxy := &httputil.ReverseProxy{
		Transport: transport, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
		Rewrite: func(r *httputil.ProxyRequest) {
			// Browsers send these to every port of localhost, whichever program they are for.
			r.Out.Header.Del("Cookie")
			r.Out.Header.Del("Authorization")
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			http.Error(w, advise(err), http.StatusBadGateway)
		},
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case !isLoopback(r.Host):
			// A web page could otherwise read the fleet, by pointing its own name at 127.0.0.1.
			http.Error(w, "the dashboard answers only as localhost or a loopback IP", http.StatusForbidden)
		case r.Method != http.MethodGet && r.Method != http.MethodHead:
			w.Header().Set("Allow", "GET, HEAD")
			http.Error(w, "the dashboard can only be read", http.StatusMethodNotAllowed)
		default:
			proxy.ServeHTTP(w, r)
		}
	})
}

func isLoopback(hostHeader string) bool {
	host := (&url.URL{Host: hostHeader}).Hostname()
	ip, _ := netip.ParseAddr(host)
	return host == "localhost" || ip.IsLoopback()
}

// openBrowser does what it can: the address has been printed anyway.
func openBrowser(address string) {
	var opener *exec.Cmd
	switch {
	case runtime.GOOS == "darwin":
		opener = exec.Command("open", address)
	case runtime.GOOS == "windows":
		opener = exec.Command("rundll32", "url.dll,FileProtocolHandler", address)
	case os.Getenv("DISPLAY") != "" || os.Getenv("WAYLAND_DISPLAY") != "":
		opener = exec.Command("xdg-open", address)
	default:
		return // without a desktop, xdg-open would start a text browser in this terminal
	}
	go func() { _ = opener.Run() }()
}
