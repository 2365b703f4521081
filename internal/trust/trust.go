// Package trust is how a client and a replica authenticate each other: the
// names that both sides must agree on, and a client's credentials. It makes no
// calls of its own.
package trust

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

const (
	// ServerName is the one name in every replica's certificate. Replicas are
	// dialled by addresses that change, and without DNS.
	ServerName = "switchyard-controlplane"
	// Audience is that of tokens meant for Switchyard. The API server does not
	// accept them, so a replica cannot act as those who show it one.
	Audience = "switchyard"

	// DefaultService is the replicas' Service, as namespace/name.
	DefaultService = "kube-system/switchyard"
	// CASuffix, after the Service's name, names the ConfigMap that publishes the
	// CA certificates and the Secret that holds their keys.
	CASuffix = "-ca"
	// CAKey is the ConfigMap's key.
	CAKey = "ca.crt"

	// DefaultTokenFile and DefaultCAFile are where the chart mounts them.
	DefaultTokenFile = "/var/run/secrets/switchyard/token"
	DefaultCAFile    = "/var/run/secrets/switchyard/" + CAKey
)

// TLSConfig returns the settings that accept a replica signed by one of the CAs in a PEM bundle.
func TLSConfig(bundle []byte) (*tls.Config, error) {
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(bundle) {
		return nil, errors.New("the CA bundle holds no certificate")
	}
	return &tls.Config{RootCAs: roots, ServerName: ServerName, MinVersion: tls.VersionTLS13}, nil
}

// DialOptions returns the credentials for a connection to a replica. The token
// is asked for at each call.
func DialOptions(bundle []byte, token func() (string, error)) ([]grpc.DialOption, error) {
	config, err := TLSConfig(bundle)
	if err != nil {
		return nil, err
	}
	return []grpc.DialOption{grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithPerRPCCredentials(bearer(token))}, nil
}

// InsecureDialOptions returns the options for a connection with no TLS and no token.
func InsecureDialOptions() []grpc.DialOption {
	return []grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials())}
}

// TokenFile returns a source of the token in a file, which is read each time
// because the kubelet replaces it.
func TokenFile(path string) func() (string, error) {
	return func() (string, error) {
		token, err := os.ReadFile(path)
		if err != nil {
			return "", fmt.Errorf("reading the token: %w", err)
		}
		return strings.TrimSpace(string(token)), nil
	}
}

type bearer func() (string, error)

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	token, err := b()
	return map[string]string{"authorization": "Bearer " + token}, err
}

func (bearer) RequireTransportSecurity() bool { return true }
