package kubeapi

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"
)

const serviceAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// access is all that a request needs.
type access struct {
	server string
	tls    *tls.Config
	token  string
}

// These are the fields that a kubeconfig for kube-proxy uses.
type (
	cluster struct {
		Server     string `json:"server"`
		ServerName string `json:"tls-server-name"`
		SkipVerify bool   `json:"insecure-skip-tls-verify"`
		CAFile     string `json:"certificate-authority"`
		CAData     []byte `json:"certificate-authority-data"`
	}
	user struct {
		Token     string    `json:"token"`
		TokenFile string    `json:"tokenFile"`
		CertFile  string    `json:"client-certificate"`
		CertData  []byte    `json:"client-certificate-data"`
		KeyFile   string    `json:"client-key"`
		KeyData   []byte    `json:"client-key-data"`
		Exec      *struct{} `json:"exec"`
	}
	named struct {
		Name    string                         `json:"name"`
		Cluster cluster                        `json:"cluster"`
		User    user                           `json:"user"`
		Context struct{ Cluster, User string } `json:"context"`
	}
	kubeconfig struct {
		Current                   string `json:"current-context"`
		Clusters, Users, Contexts []named
	}
)

func find(list []named, name string) named {
	if i := slices.IndexFunc(list, func(item named) bool { return item.Name == name }); i >= 0 {
		return list[i]
	}
	return named{}
}

// fileReader reads the files that a kubeconfig names.
type fileReader func(path string) ([]byte, error)

func relativeTo(dir string) fileReader {
	return func(path string) ([]byte, error) {
		if !filepath.IsAbs(path) {
			path = filepath.Join(dir, path)
		}
		return os.ReadFile(path)
	}
}

func (c *Client) access() (a access, _ error) {
	if c.kubeconfig == "" {
		return podAccess(c.master, relativeTo(serviceAccountDir))
	}
	content, err := os.ReadFile(c.kubeconfig)
	if err == nil {
		a, err = parseKubeconfig(content, c.master, relativeTo(filepath.Dir(c.kubeconfig)))
	}
	if err != nil {
		return access{}, fmt.Errorf("reading the kubeconfig %s: %w", c.kubeconfig, err)
	}
	return a, nil
}

// parseKubeconfig uses the current context, with master in place of its server if that is set.
func parseKubeconfig(content []byte, master string, readFile fileReader) (access, error) {
	var config kubeconfig
	if err := yaml.Unmarshal(content, &config); err != nil {
		return access{}, err
	}
	context := find(config.Contexts, config.Current).Context
	where := find(config.Clusters, context.Cluster).Cluster
	where.Server = cmp.Or(master, where.Server)
	return newAccess(where, find(config.Users, context.User).User, readFile)
}

func podAccess(server string, readFile fileReader) (access, error) {
	// The variables usually hold a ClusterIP, which works only once the node has Service rules.
	if host := os.Getenv("KUBERNETES_SERVICE_HOST"); server == "" && host != "" {
		server = net.JoinHostPort(host, cmp.Or(os.Getenv("KUBERNETES_SERVICE_PORT"), "443"))
	}
	if server == "" {
		return access{}, errors.New("there is no API server to ask: pass --master or --kubeconfig")
	}
	return newAccess(cluster{Server: server, CAFile: "ca.crt"}, user{TokenFile: "token"}, readFile)
}

func newAccess(where cluster, who user, readFile fileReader) (access, error) {
	var errs []error
	read := func(data []byte, path string) []byte {
		if len(data) > 0 || path == "" {
			return data
		}
		data, err := readFile(path)
		errs = append(errs, err)
		return data
	}
	a := access{
		server: strings.TrimSuffix(where.Server, "/"),
		token:  strings.TrimSpace(string(read([]byte(who.Token), who.TokenFile))),
		tls:    &tls.Config{ServerName: where.ServerName, InsecureSkipVerify: where.SkipVerify, MinVersion: tls.VersionTLS12},
	}
	if a.server == "" {
		return access{}, errors.New("its current context has no server")
	} else if !strings.Contains(a.server, "://") {
		a.server = "https://" + a.server
	}
	if bundle := read(where.CAData, where.CAFile); len(bundle) > 0 {
		a.tls.RootCAs = x509.NewCertPool()
		a.tls.RootCAs.AppendCertsFromPEM(bundle)
	}
	if certificate := read(who.CertData, who.CertFile); len(certificate) > 0 {
		pair, err := tls.X509KeyPair(certificate, read(who.KeyData, who.KeyFile))
		a.tls.Certificates = []tls.Certificate{pair}
		errs = append(errs, err)
	} else if who.Exec != nil && a.token == "" {
		errs = append(errs, errors.New("the agent runs no credential plugins: use a token or a client certificate"))
	}
	return a, errors.Join(errs...)
}
