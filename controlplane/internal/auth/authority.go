package auth

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/trust"
)

// The replicas share their CAs through a Secret, and each signs its own serving
// certificate. When half of a CA's life is left, a replica adds a successor. When a
// quarter is left, the replicas start to sign with the successor. That gives the new
// bundle a quarter of a lifetime to reach every client.

// maxServingLifetime is that of a serving certificate, unless CAs are short-lived too.
const maxServingLifetime = 7 * 24 * time.Hour

func (c *Certificates) renewOwn(ctx context.Context) error {
	if err := c.syncSecret(ctx); err != nil {
		return errors.Join(fmt.Errorf("keeping the CA in Secret %s/%s: %w", c.namespace, c.name, err), c.renewServing())
	}
	var certificates []*x509.Certificate
	for _, ca := range c.authorities {
		certificates = append(certificates, ca.Leaf)
	}
	published, err := c.publish(ctx, encodeCertificates(certificates))
	_ = c.setBundle(published) // an unknown bundle leaves the last one standing
	return errors.Join(err, c.renewServing())
}

// syncSecret reads the CAs, which the Secret holds under one key each, and
// replaces those that are due. Of replicas that try at once, one succeeds.
func (c *Certificates) syncSecret(ctx context.Context) error {
	secrets := c.Client.Secrets(c.namespace)
	secret, err := secrets.Get(ctx, c.name, metav1.GetOptions{})
	absent := apierrors.IsNotFound(err)
	if absent {
		secret = &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: c.name}}
	} else if err != nil {
		return err
	}
	var authorities []tls.Certificate
	kept := map[string][]byte{}
	for key, content := range secret.Data {
		ca, err := tls.X509KeyPair(content, content)
		if err != nil {
			return fmt.Errorf("its key %q: %w; empty the Secret's data to start afresh", key, err)
		}
		if left(ca.Leaf) > 0 {
			authorities, kept[key] = append(authorities, ca), content
		}
	}
	slices.SortFunc(authorities, func(a, b tls.Certificate) int { return a.Leaf.NotAfter.Compare(b.Leaf.NotAfter) })
	if len(authorities) > 0 {
		c.authorities = authorities
		if left(authorities[len(authorities)-1].Leaf) > 0.5 {
			return nil
		}
	}

	successor, err := issue(nil, c.CALifetime)
	if err != nil {
		return err
	}
	key, err := x509.MarshalPKCS8PrivateKey(successor.PrivateKey)
	if err != nil {
		return err
	}
	secret.Data = kept
	kept[fmt.Sprintf("ca-%x.pem", successor.Leaf.SubjectKeyId)] = slices.Concat(
		encodeCertificates([]*x509.Certificate{successor.Leaf}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
	if absent {
		_, err = secrets.Create(ctx, secret, metav1.CreateOptions{})
	} else {
		_, err = secrets.Update(ctx, secret, metav1.UpdateOptions{})
	}
	if err == nil {
		c.authorities = slices.Concat(authorities, []tls.Certificate{*successor})
	}
	return err
}

// left returns the part of a certificate's life that remains.
func left(certificate *x509.Certificate) float64 {
	return float64(time.Until(certificate.NotAfter)) / float64(lifetime(certificate))
}

// renewServing signs a certificate with the oldest published CA that is not near its end.
func (c *Certificates) renewServing() error {
	var signer *tls.Certificate
	published := parseCertificates(c.Bundle())
	for _, ca := range c.authorities {
		if (signer == nil || left(signer.Leaf) < 0.25) && left(ca.Leaf) > 0 && slices.ContainsFunc(published, ca.Leaf.Equal) {
			signer = &ca
		}
	}
	if signer == nil {
		return nil
	}
	if current := c.serving.Load(); current != nil && bytes.Equal(current.Leaf.AuthorityKeyId, signer.Leaf.SubjectKeyId) &&
		(left(current.Leaf) > 0.5 || current.Leaf.NotAfter.Equal(signer.Leaf.NotAfter)) {
		return nil
	}
	certificate, err := issue(signer, min(maxServingLifetime, c.CALifetime/4))
	if err == nil {
		c.serve(certificate)
	}
	return err
}

// issue makes a serving certificate, or with no signer a CA.
func issue(signer *tls.Certificate, life time.Duration) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	now := time.Now()
	template := &x509.Certificate{
		// Backdated for clocks that run behind.
		NotBefore: now.Add(-min(time.Hour, life/20)), NotAfter: now.Add(life),
		BasicConstraintsValid: true,
	}
	if signer == nil {
		template.Subject = pkix.Name{CommonName: "Switchyard CA " + strings.ToLower(rand.Text()[:8])}
		template.IsCA, template.MaxPathLenZero, template.KeyUsage = true, true, x509.KeyUsageCertSign
		signer = &tls.Certificate{Leaf: template, PrivateKey: key}
	} else {
		template.Subject, template.DNSNames = pkix.Name{CommonName: trust.ServerName}, []string{trust.ServerName}
		template.KeyUsage, template.ExtKeyUsage = x509.KeyUsageDigitalSignature, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
		if template.NotAfter.After(signer.Leaf.NotAfter) {
			template.NotAfter = signer.Leaf.NotAfter
		}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, signer.Leaf, key.Public(), signer.PrivateKey)
	if err != nil {
		return nil, fmt.Errorf("signing a certificate: %w", err)
	}
	leaf, err := x509.ParseCertificate(der)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}

func parseCertificates(bundle []byte) (certificates []*x509.Certificate) {
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		if certificate, err := x509.ParseCertificate(block.Bytes); err == nil {
			certificates = append(certificates, certificate)
		}
	}
	return certificates
}

func encodeCertificates(certificates []*x509.Certificate) (bundle []byte) {
	for _, certificate := range certificates {
		bundle = append(bundle, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Raw})...)
	}
	return bundle
}
