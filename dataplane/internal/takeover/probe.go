package takeover

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"
)

// ServerHeader is the Server header of the agent's own pages, which are
// otherwise made to look like kube-proxy's.
const ServerHeader = "switchyard"

// UserAgent marks the requests that look for kube-proxy, which the agent does not count as probes.
const UserAgent = "switchyard-takeover"

const (
	probeTimeout = 2 * time.Second
	maxPageSize  = 8 << 20
)

// Addresses are where the configuration puts kube-proxy's servers, and so the
// agent's. An empty one means no server. The default addresses are tried as well.
type Addresses struct{ Health, Metrics string }

// holder is what is behind a port.
type holder int

const (
	noServer   holder = iota // none is configured, or its address is not this node's
	free                     // nothing listens
	silent                   // something listens, and has not answered in time
	switchyard               // an agent answers
	kubeProxy                // kube-proxy answers
	foreign                  // another program answers
)

// server describes one of kube-proxy's two HTTP servers.
type server struct {
	defaultAddress, path string
	recognises           func(body []byte) bool
}

var (
	healthServer = server{"127.0.0.1:10256", "/livez", func(body []byte) bool {
		return bytes.Contains(body, []byte(`"lastUpdated"`))
	}}
	metricsServer = server{"127.0.0.1:10249", "/proxyMode", func(body []byte) bool {
		return slices.Contains([]string{"iptables", "ipvs", "nftables"}, string(body))
	}}
)

// probe is the result of asking for one server.
type probe struct {
	// configured is at the configured address. usual is at the default address if
	// that differs, or is a kube-proxy on the default port of one of the node's IPs.
	configured, usual holder
	// url and body are those of kube-proxy's answer, if there was one.
	url  string
	body []byte
}

func (p probe) found(h holder) bool { return p.configured == h || p.usual == h }

func (s server) probe(ctx context.Context, configured string, nodeIPs ...netip.Addr) (p probe) {
	ask := func(address string) holder {
		h, body := get(ctx, "http://"+address+s.path)
		if h == foreign && s.recognises(body) {
			h, p.url, p.body = kubeProxy, "http://"+address, body
		}
		return h
	}
	address := localAddress(configured)
	if address != s.defaultAddress {
		p.usual = ask(s.defaultAddress)
	}
	if address != "" {
		p.configured = ask(address)
	}
	// A manifest may give kube-proxy each node's own IP, which a shared configuration cannot say.
	defaultPort := netip.MustParseAddrPort(s.defaultAddress).Port()
	for _, ip := range nodeIPs {
		onNode := localAddress(netip.AddrPortFrom(ip, defaultPort).String())
		if onNode != "" && !p.found(kubeProxy) && ask(onNode) == kubeProxy {
			p.usual = kubeProxy
		}
	}
	return p
}

// localAddress returns where to dial a listener on this node, or "" if there can be none.
func localAddress(listener string) string {
	address, err := netip.ParseAddrPort(listener)
	if err != nil {
		return ""
	}
	if address.Addr().IsUnspecified() {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), address.Port()).String()
	}
	socket, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(address.Addr(), 0)))
	if err == nil {
		_ = socket.Close()
	} else if errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.EAFNOSUPPORT) {
		return ""
	}
	return address.String()
}

// get fetches a page. Any answer but an agent's counts as foreign.
func get(ctx context.Context, url string) (holder, []byte) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return noServer, nil
	}
	request.Header.Set("User-Agent", UserAgent)
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		_, ofSocket := errors.AsType[*net.OpError](err)
		switch {
		case errors.Is(err, syscall.ECONNREFUSED):
			return free, nil
		case ofSocket || ctx.Err() != nil || errors.Is(err, io.EOF):
			return silent, nil
		}
		return foreign, nil // it does not speak HTTP
	}
	defer response.Body.Close()
	if response.Header.Get("Server") == ServerHeader {
		return switchyard, nil
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxPageSize))
	if err != nil {
		return silent, nil
	}
	return foreign, body
}

// processRuns looks for a kube-proxy in this network namespace, which takes hostPID.
func processRuns() bool {
	// Each network namespace has its own files under net, and anyone may look at them.
	here, err := os.Stat("/proc/self/net/dev")
	if err != nil {
		return false
	}
	processes, _ := os.ReadDir("/proc")
	return slices.ContainsFunc(processes, func(process os.DirEntry) bool {
		dir := filepath.Join("/proc", process.Name())
		if name, _ := os.ReadFile(filepath.Join(dir, "comm")); string(name) != "kube-proxy\n" {
			return false
		}
		there, err := os.Stat(filepath.Join(dir, "net/dev"))
		return err == nil && os.SameFile(here, there)
	})
}
