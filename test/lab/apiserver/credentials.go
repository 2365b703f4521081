package apiserver

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/keyutil"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

// TokenRequest describes a service account's token.
type TokenRequest struct {
	Namespace, Account string
	// Audience is the API server's own when empty.
	Audience string
	// Node, when set, binds the token to a pod on that node, as the kubelet's are.
	Node string
}

// Token issues a token that is valid for an hour. It creates the namespace, the
// account and the pod if they are missing, and grants them nothing.
func (s *Server) Token(ctx context.Context, r TokenRequest) (string, error) {
	if err := s.ensureNamespace(ctx, r.Namespace); err != nil {
		return "", err
	}
	accounts := s.Client.CoreV1().ServiceAccounts(r.Namespace)
	_, err := accounts.Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: r.Account}}, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return "", fmt.Errorf("creating service account %s: %w", r.Account, err)
	}
	request := &authenticationv1.TokenRequest{}
	if r.Audience != "" {
		request.Spec.Audiences = []string{r.Audience}
	}
	if r.Node != "" {
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: r.Account + "-" + r.Node},
			Spec:       corev1.PodSpec{NodeName: r.Node, ServiceAccountName: r.Account, Containers: []corev1.Container{{Name: "main", Image: "none"}}},
		}
		if _, err := s.Client.CoreV1().Pods(r.Namespace).Create(ctx, pod, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return "", fmt.Errorf("creating pod %s: %w", pod.Name, err)
		}
		request.Spec.BoundObjectRef = &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name}
	}
	issued, err := accounts.CreateToken(ctx, r.Account, request, metav1.CreateOptions{})
	if err != nil {
		return "", fmt.Errorf("issuing a token for %s: %w", r.Account, err)
	}
	return issued.Status.Token, nil
}

// KubeconfigFor writes a kubeconfig that holds the token, and returns its path.
func (s *Server) KubeconfigFor(token string) (string, error) {
	return s.writeKubeconfig(&clientcmdapi.AuthInfo{Token: token})
}

func (s *Server) writeKubeconfig(user *clientcmdapi.AuthInfo) (string, error) {
	const name = "lab"
	path := s.path("kubeconfig-" + rand.Text())
	return path, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: s.URL, CertificateAuthorityData: s.CA}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: user},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, path)
}

func (s *Server) writeCredentials() (err error) {
	s.CA, _, err = s.selfSign("server", &x509.Certificate{
		Subject:     pkix.Name{CommonName: "kube-apiserver"},
		IPAddresses: []net.IP{s.Host.IP[lab.IPv4].AsSlice(), s.Host.IP[lab.IPv6].AsSlice(), lab.ServiceRange.Nth(1)[lab.IPv4].AsSlice()},
	})
	certificate, key, adminErr := s.selfSign("admin", &x509.Certificate{
		Subject: pkix.Name{CommonName: "admin", Organization: []string{"system:masters"}},
	})
	_, _, tokensErr := s.selfSign("tokens", &x509.Certificate{})
	if err := errors.Join(err, adminErr, tokensErr); err != nil {
		return err
	}
	if s.Kubeconfig, err = s.writeKubeconfig(&clientcmdapi.AuthInfo{ClientCertificateData: certificate, ClientKeyData: key}); err != nil {
		return err
	}
	if s.Config, err = clientcmd.BuildConfigFromFlags("", s.Kubeconfig); err != nil {
		return err
	}
	s.Config.QPS = -1
	s.Config.WarningHandler = rest.NoWarnings{} // tests apply odd objects on purpose
	protobuf := rest.CopyConfig(s.Config)
	protobuf.ContentType = runtime.ContentTypeProtobuf
	s.Client, err = kubernetes.NewForConfig(protobuf)
	return err
}

// selfSign writes NAME.crt and NAME.key, and returns their contents.
func (s *Server) selfSign(name string, template *x509.Certificate) (certificate, key []byte, err error) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(1, 0, 0)
	template.IsCA, template.BasicConstraintsValid = true, true
	der, err := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	if err != nil {
		return nil, nil, err
	}
	certificate = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	if key, err = keyutil.MarshalPrivateKeyToPEM(private); err != nil {
		return nil, nil, err
	}
	return certificate, key, errors.Join(os.WriteFile(s.path(name+".crt"), certificate, 0o644), os.WriteFile(s.path(name+".key"), key, 0o600))
}
