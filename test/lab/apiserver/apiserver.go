// Package apiserver runs a real etcd and kube-apiserver on a lab host. There is
// no controller manager and no kubelet: objects change only when told to.
package apiserver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

// Port is where the API server listens on its host.
const Port = 6443

const etcdURL = "http://127.0.0.1:2379"

// Server is an API server with RBAC, service-account tokens and both families
// of Service addresses. It is an [objects.Store], and ends with its host.
type Server struct {
	Host *lab.Host
	URL  string
	// CA is the certificate, in PEM, that vouches for the server.
	CA []byte
	// Kubeconfig is a file with an administrator's client certificate.
	Kubeconfig string
	// Config and Client are that administrator's, with no rate limit.
	Config *rest.Config
	Client kubernetes.Interface

	Etcd, Process *lab.Process

	namespaces sync.Map // those known to exist
}

// Start runs etcd and kube-apiserver on the host, with any further flags for
// the latter, and waits until they are ready.
func Start(ctx context.Context, host *lab.Host, flags ...string) (*Server, error) {
	etcd, etcdErr := lab.FindKubernetesProgram("etcd")
	apiserver, apiserverErr := lab.FindKubernetesProgram("kube-apiserver")
	if err := errors.Join(etcdErr, apiserverErr); err != nil {
		return nil, err
	}
	s := &Server{Host: host, URL: "https://" + host.Addr(Port).String()}
	err := s.writeCredentials()
	if err != nil {
		return nil, fmt.Errorf("making the API server's credentials: %w", err)
	}
	s.Etcd, err = host.Start(host.Command(etcd,
		"--data-dir="+s.path("etcd"),
		"--listen-client-urls="+etcdURL, "--advertise-client-urls="+etcdURL,
		// A lone member still waits out an election before it serves.
		"--heartbeat-interval=20", "--election-timeout=100",
	))
	if err != nil {
		return nil, err
	}
	if err := s.awaitEtcd(ctx); err != nil {
		return nil, err
	}
	s.Process, err = host.Start(host.Command(apiserver, append([]string{
		"--etcd-servers=" + etcdURL,
		"--advertise-address=" + host.IP[lab.IPv4].String(),
		fmt.Sprint("--secure-port=", Port),
		"--tls-cert-file=" + s.path("server.crt"), "--tls-private-key-file=" + s.path("server.key"),
		"--client-ca-file=" + s.path("admin.crt"),
		"--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + s.path("tokens.key"), "--service-account-signing-key-file=" + s.path("tokens.key"),
		"--service-cluster-ip-range=" + lab.ServiceRange.String(),
		"--allow-privileged",
		// No controller would make the default accounts or lift the taints.
		"--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
	}, flags...)...))
	if err != nil {
		return nil, err
	}
	// On a slow processor it gives up when creating its built-in objects takes
	// over 30 seconds, but keeps those that it made for the next attempt.
	err = s.awaitReady(ctx)
	for retries := 3; err != nil && retries > 0 && ctx.Err() == nil && strings.Contains(s.Process.Log(), "PostStartHook"); retries-- {
		err = s.Restart(ctx)
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Server) path(name string) string { return filepath.Join(s.Host.Dir, name) }

// awaitEtcd spares the API server a second of back-off on its first connection.
func (s *Server) awaitEtcd(ctx context.Context) error {
	return s.Etcd.Await(ctx, func() error {
		_, err := s.Host.GetOK(ctx, etcdURL+"/health")
		return err
	})
}

func (s *Server) awaitReady(ctx context.Context) error {
	return s.Process.Await(ctx, func() error {
		if err := s.Client.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error(); err != nil {
			return err
		}
		// This appears once the default namespace and the Service ranges exist.
		_, err := s.Client.CoreV1().Services(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
		return err
	})
}

// Restart kills the API server if it runs, starts it, and waits until it is ready.
func (s *Server) Restart(ctx context.Context) error {
	if err := s.Process.Restart(); err != nil {
		return err
	}
	return s.awaitReady(ctx)
}

// Backup is a copy of etcd's data.
type Backup struct{ dir string }

// Backup copies etcd's data, freezing it meanwhile.
func (s *Server) Backup() (Backup, error) {
	dir, err := os.MkdirTemp(s.Host.Dir, "backup")
	if err != nil {
		return Backup{}, err
	}
	if err := s.Etcd.Freeze(); err != nil {
		return Backup{}, err
	}
	return Backup{dir}, errors.Join(os.CopyFS(dir, os.DirFS(s.path("etcd"))), s.Etcd.Thaw())
}

// Restore restarts both programs on a backup, so that resource versions go back.
func (s *Server) Restore(ctx context.Context, backup Backup) error {
	data := s.path("etcd")
	err := errors.Join(s.Process.Kill(), s.Etcd.Kill(), os.RemoveAll(data), os.Mkdir(data, 0o700), os.CopyFS(data, os.DirFS(backup.dir)))
	if err != nil {
		return fmt.Errorf("restoring etcd: %w", err)
	}
	s.namespaces.Clear()
	if err := s.Etcd.Restart(); err != nil {
		return err
	}
	if err := s.awaitEtcd(ctx); err != nil {
		return err
	}
	return s.Restart(ctx)
}
