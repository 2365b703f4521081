package auth

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	fakecore "k8s.io/client-go/kubernetes/typed/core/v1/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/switchyard-proxy/switchyard/internal/trust"
)

const caLifetime = 40 * time.Minute

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func emptyAPI() *fakecore.FakeCoreV1 {
	api := &fakecore.FakeCoreV1{Fake: &clienttesting.Fake{}}
	api.AddReactor("*", "*", clienttesting.ObjectReaction(clienttesting.NewObjectTracker(scheme.Scheme, scheme.Codecs.UniversalDecoder())))
	return api
}

func options(api *fakecore.FakeCoreV1) CertificateOptions {
	return CertificateOptions{Client: api, Service: "ns/sy", CALifetime: caLifetime, Log: zap.NewNop(), Metrics: prometheus.NewRegistry()}
}

func published(t *testing.T, api *fakecore.FakeCoreV1) []byte {
	return []byte(must(api.ConfigMaps("ns").Get(t.Context(), "sy-ca", metav1.GetOptions{})).Data[trust.CAKey])
}

// verify does what a client with this bundle does with the replica's certificate.
func verify(c *Certificates, bundle []byte) error {
	certificate, err := c.TLSConfig().GetCertificate(nil)
	if err != nil {
		return err
	}
	config := must(trust.TLSConfig(bundle))
	_, err = certificate.Leaf.Verify(x509.VerifyOptions{Roots: config.RootCAs, DNSName: config.ServerName})
	return err
}

func TestClientsWithALateBundleTrustEveryReplicaThroughRotations(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := emptyAPI()
		var replicas []*Certificates
		for range 2 {
			replica := must(NewCertificates(options(api)))
			go replica.Run(t.Context())
			replicas = append(replicas, replica)
			time.Sleep(10 * time.Second)
		}
		var bundles [][]byte
		for minute := range 120 {
			bundles = append(bundles, published(t, api))
			// A quarter of a lifetime, less the time between renewals, is what clients are promised.
			late := bundles[max(minute-8, 0)]
			for i, replica := range replicas {
				if err := errors.Join(verify(replica, late), verify(replica, bundles[minute])); err != nil {
					t.Fatalf("minute %d, replica %d: %v", minute, i, err)
				}
			}
			time.Sleep(time.Minute)
		}
		last := bundles[len(bundles)-1]
		if n := len(parseCertificates(last)); n > 3 || bytes.Contains(last, bundles[0]) || bytes.Contains(last, []byte("PRIVATE")) {
			t.Errorf("the bundle has %d CAs, and must have neither an expired one nor a key:\n%s", n, last)
		}
	})
}

func TestNoCertificateIsServedUntilItsCAIsPublished(t *testing.T) {
	api, refusal := emptyAPI(), errors.New("forbidden")
	api.PrependReactor("create", "configmaps", func(clienttesting.Action) (bool, runtime.Object, error) { return refusal != nil, nil, refusal })
	c := must(NewCertificates(options(api)))
	if err := c.renewOwn(t.Context()); !errors.Is(err, refusal) || c.Check() == nil {
		t.Errorf("without the ConfigMap: renewing gave %v, and the check %v", err, c.Check())
	}
	refusal = nil
	if err := errors.Join(c.renewOwn(t.Context()), verify(c, published(t, api))); err != nil {
		t.Error(err)
	}
}

func TestADamagedSecretLeavesTheCertificateInUse(t *testing.T) {
	api := emptyAPI()
	c := must(NewCertificates(options(api)))
	if err := c.renewOwn(t.Context()); err != nil {
		t.Fatal(err)
	}
	secret := must(api.Secrets("ns").Get(t.Context(), "sy-ca", metav1.GetOptions{}))
	secret.Data = map[string][]byte{"ca-1.pem": []byte("damaged")}
	must(api.Secrets("ns").Update(t.Context(), secret, metav1.UpdateOptions{}))
	if err := c.renewOwn(t.Context()); err == nil || !strings.Contains(err.Error(), "ca-1.pem") {
		t.Errorf("got %v, want an error that names the key", err)
	}
	if err := verify(c, published(t, api)); err != nil {
		t.Error(err)
	}
}

func withKey(certificate *tls.Certificate) []byte {
	key := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(certificate.PrivateKey))})
	return slices.Concat(encodeCertificates([]*x509.Certificate{certificate.Leaf}), key)
}

func TestTheUsersFilesAreUsedOnlyWhenTheyFit(t *testing.T) {
	api, dir := emptyAPI(), t.TempDir()
	o := options(api)
	o.CertFile, o.KeyFile, o.CAFile = filepath.Join(dir, "cert"), filepath.Join(dir, "key"), filepath.Join(dir, "ca")
	write := func(path string, certificate *tls.Certificate) {
		if err := os.WriteFile(path, withKey(certificate), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	ca := must(issue(nil, time.Hour))
	first, second := must(issue(ca, time.Hour)), must(issue(ca, time.Hour))
	write(o.CAFile, ca)
	write(o.CertFile, first)
	write(o.KeyFile, first)
	c := must(NewCertificates(o))
	for _, step := range []struct {
		what      string
		cert, key *tls.Certificate
		problem   string
		serves    *tls.Certificate
	}{
		{"at first", first, first, "<nil>", first},
		{"before the new key has come", second, first, "--tls-key-file", first},
		{"with a certificate for another name", ca, ca, "must have the DNS name", first},
		{"with both replaced", second, second, "<nil>", second},
	} {
		write(o.CertFile, step.cert)
		write(o.KeyFile, step.key)
		if err := c.renewFromFiles(t.Context()); !strings.Contains(fmt.Sprint(err), step.problem) || !c.serving.Load().Leaf.Equal(step.serves.Leaf) {
			t.Errorf("%s: got %v, want %s, or else the wrong certificate is served", step.what, err, step.problem)
		}
	}
	if bundle := published(t, api); verify(c, bundle) != nil || bytes.Contains(bundle, []byte("PRIVATE")) {
		t.Errorf("the published bundle must have the CA, and not its key:\n%s", bundle)
	}
}

func TestOnePortServesTLSAndPlainHTTP(t *testing.T) {
	c := must(NewCertificates(options(emptyAPI())))
	if err := c.renewOwn(t.Context()); err != nil {
		t.Fatal(err)
	}
	listener := EitherListener(must(net.Listen("tcp", "127.0.0.1:0")), c.TLSConfig())
	defer listener.Close()
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.TLS != nil) }))
	}()
	// A client that sends nothing must not hold up the others.
	defer must(net.Dial("tcp", listener.Addr().String())).Close()
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: must(trust.TLSConfig(c.Bundle())), DisableKeepAlives: true}}
	for scheme, want := range map[string]string{"http": "false", "https": "true"} {
		response, err := client.Get(scheme + "://" + listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		if got := string(must(io.ReadAll(response.Body))); got != want {
			t.Errorf("over %s the handler saw TLS: %s", scheme, got)
		}
		_ = response.Body.Close()
	}
}

// FuzzBundle checks that whatever a CA file holds, only certificates are published.
func FuzzBundle(f *testing.F) {
	f.Add(slices.Concat(withKey(must(issue(nil, time.Hour))), []byte("text\n"), withKey(must(issue(nil, time.Hour)))))
	f.Fuzz(func(t *testing.T, file []byte) {
		certificates := parseCertificates(file)
		bundle := encodeCertificates(certificates)
		if !slices.EqualFunc(certificates, parseCertificates(bundle), (*x509.Certificate).Equal) || bytes.Count(bundle, []byte("-----BEGIN ")) != len(certificates) {
			t.Fatalf("%d certificates became:\n%s", len(certificates), bundle)
		}
	})
}
