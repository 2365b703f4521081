// Package auth proves to clients that they have reached a replica, and finds
// out who they are and what they may do. It knows nothing of views or streams.
package auth

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/trust"
)

// CertificateOptions say where a replica's certificate comes from.
type CertificateOptions struct {
	Client coreclient.CoreV1Interface
	// Service is the replicas' own. The Secret and the ConfigMap are named after it.
	Service state.Name
	// CertFile, KeyFile and CAFile are the user's own. Without them the replicas
	// keep a CA of their own, and replace it every half CALifetime.
	CertFile, KeyFile, CAFile string
	CALifetime                time.Duration

	Log     *zap.Logger
	Metrics prometheus.Registerer
}

// Certificates keeps a replica's certificate, and the published CA bundle, current.
type Certificates struct {
	CertificateOptions
	namespace, name string

	serving atomic.Pointer[tls.Certificate]
	bundle  atomic.Pointer[[]byte] // as last known to be published
	// authorities are those last read from the Secret, oldest first.
	authorities []tls.Certificate
	publishedAt time.Time

	expiry, lifetime *prometheus.GaugeVec
}

// NewCertificates fails if the user's files cannot be used. A CA of its own is
// not made, or read, until Run.
func NewCertificates(options CertificateOptions) (*Certificates, error) {
	namespace, name := options.Service.Split()
	c := &Certificates{
		CertificateOptions: options, namespace: namespace, name: name + trust.CASuffix,
		expiry:   metric.With(options.Metrics).Gauges("switchyard_certificate_expiry_timestamp_seconds", "When the serving certificate, and the longest-lived CA, expire.", "certificate"),
		lifetime: metric.With(options.Metrics).Gauges("switchyard_certificate_lifetime_seconds", "The whole time for which each is valid.", "certificate"),
	}
	c.bundle.Store(new([]byte))
	if options.CertFile != "" {
		return c, c.loadFiles()
	}
	return c, nil
}

// TLSConfig returns server settings that always use the current certificate.
func (c *Certificates) TLSConfig() *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, SessionTicketsDisabled: true,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.serving.Load(), c.Check() },
	}
}

// Check fails while there is no certificate to serve.
func (c *Certificates) Check() error {
	if c.serving.Load() == nil {
		return fmt.Errorf("no certificate yet: the Secret and the ConfigMap %s/%s must be readable and writable", c.namespace, c.name)
	}
	return nil
}

// Bundle returns the CA certificates that clients trust, in PEM.
func (c *Certificates) Bundle() []byte { return *c.bundle.Load() }

// Run renews until ctx ends. A failure leaves the current certificate in use.
func (c *Certificates) Run(ctx context.Context) {
	renew, period := c.renewOwn, min(time.Minute, c.CALifetime/40)
	if c.CertFile != "" {
		renew, period = c.renewFromFiles, time.Second
	}
	for lastFailure := ""; ; {
		attempt, cancel := context.WithTimeout(ctx, 10*time.Second)
		err := renew(attempt)
		cancel()
		next := period
		if err == nil {
			lastFailure = ""
		} else if next = min(period, time.Second); err.Error() != lastFailure && ctx.Err() == nil && !lostRace(err) {
			lastFailure = err.Error()
			c.Log.Error("Cannot renew certificates; the current ones stay in use", zap.Error(err))
		}
		if !pause.For(ctx, next) {
			return
		}
	}
}

// lostRace reports whether another replica made the same write first.
func lostRace(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }

func (c *Certificates) serve(certificate *tls.Certificate) {
	c.serving.Store(certificate)
	c.observe("serving", certificate.Leaf)
}

func (c *Certificates) observe(label string, certificate *x509.Certificate) {
	c.expiry.WithLabelValues(label).Set(float64(certificate.NotAfter.Unix()))
	c.lifetime.WithLabelValues(label).Set(lifetime(certificate).Seconds())
}

func lifetime(certificate *x509.Certificate) time.Duration {
	return certificate.NotAfter.Sub(certificate.NotBefore)
}

// setBundle takes a bundle as the one that clients trust, unless it holds no certificate.
func (c *Certificates) setBundle(bundle []byte) error {
	authorities := parseCertificates(bundle)
	if len(authorities) == 0 {
		return errors.New("it holds no certificate")
	}
	c.bundle.Store(&bundle)
	c.observe("ca", slices.MaxFunc(authorities, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }))
	return nil
}

// publish makes the ConfigMap hold a bundle. It returns what the ConfigMap
// holds afterwards, also when it fails.
func (c *Certificates) publish(ctx context.Context, bundle []byte) (published []byte, _ error) {
	maps := c.Client.ConfigMaps(c.namespace)
	object, err := maps.Get(ctx, c.name, metav1.GetOptions{})
	data := map[string]string{trust.CAKey: string(bundle)}
	switch {
	case apierrors.IsNotFound(err):
		_, err = maps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: c.name}, Data: data}, metav1.CreateOptions{})
	case err == nil && object.Data[trust.CAKey] != string(bundle):
		published, object.Data = []byte(object.Data[trust.CAKey]), data
		_, err = maps.Update(ctx, object, metav1.UpdateOptions{})
	}
	if err != nil {
		return published, fmt.Errorf("publishing the CA in ConfigMap %s/%s: %w", c.namespace, c.name, err)
	}
	return bundle, nil
}
