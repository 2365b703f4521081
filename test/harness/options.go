package harness

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"slices"

	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/cluster"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// Proxy is a program under test.
type Proxy string

// The proxies.
const (
	Switchyard Proxy = "switchyard"
	KubeProxy  Proxy = "kube-proxy"
)

// Source is where a cluster keeps its objects.
type Source string

// The sources.
const (
	APIServer Source = "apiserver"
	Manifests Source = "manifests"
)

var sources = map[Source]cluster.Source{APIServer: apiserver.Source(), Manifests: cluster.Manifests}

var errNoAPIServer = errors.New("kube-proxy cannot read manifests: it needs an API server")

// Options describe a cluster. The zero value is Switchyard on iptables-nft, with
// one replica and an API server.
type Options struct {
	Proxy    Proxy
	Mode     proxy.Mode
	Source   Source
	Replicas int
}

// Flags defines the test flags -proxy, -mode and -source, and returns the
// options that they will be parsed into.
func Flags() *Options {
	o := Options{}.withDefaults()
	flag.StringVar((*string)(&o.Proxy), "proxy", string(o.Proxy), "the proxy to test: switchyard or kube-proxy")
	flag.StringVar((*string)(&o.Mode), "mode", string(o.Mode), fmt.Sprint("its mode: one of ", proxy.Modes))
	flag.StringVar((*string)(&o.Source), "source", string(o.Source), "where objects are kept: apiserver or manifests")
	return &o
}

func (o Options) withDefaults() Options {
	return Options{
		Proxy:    cmp.Or(o.Proxy, Switchyard),
		Mode:     cmp.Or(o.Mode, proxy.IPTablesNFT),
		Source:   cmp.Or(o.Source, APIServer),
		Replicas: cmp.Or(o.Replicas, 1),
	}
}

func (o Options) validate() error {
	if o.Proxy == KubeProxy && o.Source == Manifests {
		return errNoAPIServer
	}
	return errors.Join(
		oneOf("proxy", o.Proxy, Switchyard, KubeProxy),
		oneOf("mode", o.Mode, proxy.Modes...),
		oneOf("source", o.Source, APIServer, Manifests),
	)
}

func oneOf[T ~string](what string, value T, known ...T) error {
	if !slices.Contains(known, value) {
		return fmt.Errorf("unknown %s %q: want one of %v", what, value, known)
	}
	return nil
}

// NoReplicas, as [Options.Replicas], leaves it to the test to start replicas,
// and to name them to its agents.
const NoReplicas = -1
