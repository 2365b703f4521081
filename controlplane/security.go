package controlplane

import (
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/auth"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/trust"
)

// security is a replica's certificates and its checks of callers. With
// --insecure it is the zero value, which has neither.
type security struct {
	certificates  *auth.Certificates
	guard         *auth.Guard
	tokenFile     string
	serverOptions []grpc.ServerOption
}

func (r *replica) newSecurity(spawn fleet.Spawn) (security, error) {
	c, client := &r.config, r.api.Client
	if c.Insecure {
		return security{}, nil
	}
	certificates, err := auth.NewCertificates(auth.CertificateOptions{
		Client: client.CoreV1(), Service: state.Name(c.Service), Log: r.log, Metrics: r.registry,
		CertFile: c.TLSCertFile, KeyFile: c.TLSKeyFile, CAFile: c.CAFile, CALifetime: c.CALifetime,
	})
	serverOptions := []grpc.ServerOption{grpc.Creds(credentials.NewTLS(certificates.TLSConfig()))}
	return security{certificates, auth.NewGuard(client, state.Name(c.AgentServiceAccount), spawn), c.TokenFile, serverOptions}, err
}

// check fails while clients could not verify this replica.
func (s security) check() error {
	if s.certificates == nil {
		return nil
	}
	return s.certificates.Check()
}

func (s security) httpListener(plain net.Listener) net.Listener {
	if s.certificates == nil {
		return plain
	}
	return auth.EitherListener(plain, s.certificates.TLSConfig())
}

func (s security) peerDialOptions() ([]grpc.DialOption, error) {
	if s.certificates == nil {
		return trust.InsecureDialOptions(), nil
	}
	return trust.DialOptions(s.certificates.Bundle(), trust.TokenFile(s.tokenFile))
}
