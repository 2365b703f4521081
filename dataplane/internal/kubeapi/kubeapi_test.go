package kubeapi

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one with %q", err, text)
	}
}

// apiServer is a server on loopback, with its certificate and key as files in dir.
type apiServer struct {
	*httptest.Server
	dir string
}

func serve(t *testing.T, handler http.HandlerFunc) apiServer {
	s := apiServer{httptest.NewUnstartedServer(handler), t.TempDir()}
	s.TLS = &tls.Config{ClientAuth: tls.RequestClientCert}
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.StartTLS()
	t.Cleanup(s.Close)
	key, err := x509.MarshalPKCS8PrivateKey(s.TLS.Certificates[0].PrivateKey)
	must(t, err)
	s.write(t, "tls.key", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
	s.write(t, "tls.crt", s.certificate())
	return s
}

func (s apiServer) certificate() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw})
}

func (s apiServer) write(t *testing.T, name string, content []byte) {
	must(t, os.WriteFile(filepath.Join(s.dir, name), content, 0o600))
}

func (s apiServer) client(t *testing.T, cluster, user string) *Client {
	s.write(t, "kubeconfig", kubeconfigWith(fmt.Sprintf("server: %q, %s", s.URL, cluster), user))
	return New("", filepath.Join(s.dir, "kubeconfig"), "system/switchyard")
}

const trusted = "certificate-authority: tls.crt"

func answer(code int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { http.Error(w, body, code) }
}

// object returns a reply of that kind, with further fields.
func object(kind, fields string) string {
	return fmt.Sprintf(`{"kind": %q, "metadata": {"resourceVersion": "1"}, %s}`, kind, fields)
}

func TestReplicasAreTheGRPCEndpointsOfTheService(t *testing.T) {
	s := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/apis/discovery.k8s.io/v1/namespaces/system/endpointslices" || r.FormValue("labelSelector") != "kubernetes.io/service-name=switchyard" {
			t.Errorf("the request is for %s", r.URL)
		}
		fmt.Fprint(w, object("EndpointSliceList", `"items": [
			{"ports": [{"name": "metrics", "port": 1}, {"name": "grpc", "port": 2}], "endpoints": [{"addresses": ["192.0.2.2"]}, {"addresses": []}]},
			{"ports": [{"port": 2}], "endpoints": [{"addresses": ["2001:db8::1"]}, {"addresses": ["192.0.2.2"]}]}]`))
	})
	got, err := s.client(t, trusted, "").Replicas(t.Context())
	if want := []string{"192.0.2.2:2", "[2001:db8::1]:2"}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestTheBundleComesFromTheServicesConfigMap(t *testing.T) {
	s := serve(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, object("ConfigMap", `"data": {"ca.crt": %q}`), r.URL.Path)
	})
	got, err := s.client(t, trusted, "").Bundle(t.Context())
	if err != nil || string(got) != "/api/v1/namespaces/system/configmaps/switchyard-ca" {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestAnAnswerThatIsOfNoUseIsAnError(t *testing.T) {
	for text, handler := range map[string]http.HandlerFunc{
		"has no endpoints":         answer(http.StatusOK, object("EndpointSliceList", `"items": []`)),
		"answers: not for you":     answer(http.StatusForbidden, `{"message": "not for you"}`),
		"answers: 502 Bad Gateway": answer(http.StatusBadGateway, "<html>"),
		"unexpected end":           answer(http.StatusOK, `{"padding": "`+strings.Repeat("x", maxBytes)+`"}`),
	} {
		_, err := serve(t, handler).client(t, trusted, "").Replicas(t.Context())
		expectError(t, err, text)
	}
	_, err := serve(t, answer(http.StatusOK, object("ConfigMap", `"data": {}`))).client(t, trusted, "").Bundle(t.Context())
	expectError(t, err, "no replica has published it")
}

func TestAMalformedReplyGivesNoAddresses(t *testing.T) {
	const items = `"items": [{"ports": [{"port": 2}], "endpoints": [{"addresses": ["192.0.2.2"]}]}]`
	whole := object("EndpointSliceList", items)
	for _, body := range []string{
		"", "{}", "null", "<html>", whole[:len(whole)-1], whole + "<html>",
		object("Status", `"status": "Success"`), object("PodList", items), object("EndpointSliceList", `"items": null`),
		`{"kind": "EndpointSliceList", ` + items + "}",
		strings.Replace(whole, `"1"`, `"1", "continue": "next"`, 1), strings.Replace(whole, `"port": 2`, `"port": null`, 1),
	} {
		if got, err := serve(t, answer(http.StatusOK, body)).client(t, trusted, "").Replicas(t.Context()); err == nil {
			t.Errorf("the reply %s gave %v", body, got)
		}
	}
}

func TestTheServerIsVerifiedAsTheKubeconfigSays(t *testing.T) {
	s := serve(t, answer(http.StatusOK, object("ConfigMap", `"data": {}`)))
	for cluster, accepted := range map[string]bool{
		trusted: true,
		"certificate-authority-data: " + base64.StdEncoding.EncodeToString(s.certificate()): true,
		"insecure-skip-tls-verify: true": true,
		"":                               false,
		"certificate-authority: tls.key": false,
		trusted + ", tls-server-name: other.invalid": false,
	} {
		err := s.client(t, cluster, "").get(t.Context(), "/", "ConfigMap", &struct{}{})
		if _, refused := errors.AsType[*tls.CertificateVerificationError](err); accepted && err != nil || !accepted && !refused {
			t.Errorf("with {%.40s}: %v", cluster, err)
		}
	}
}

func TestEachRequestCarriesTheLatestCredentials(t *testing.T) {
	s := serve(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, object("Echo", `"text": "%s, %d certificate"`), r.Header.Get("Authorization"), len(r.TLS.PeerCertificates))
	})
	c := s.client(t, trusted, "tokenFile: token, client-certificate: tls.crt, client-key: "+filepath.Join(s.dir, "tls.key"))
	for _, token := range []string{"first", "rotated"} {
		s.write(t, "token", []byte(token))
		var seen struct{ Text string }
		must(t, c.get(t.Context(), "/", "Echo", &seen))
		if seen.Text != "Bearer "+token+", 1 certificate" {
			t.Errorf("with the %s token, the server saw %q", token, seen.Text)
		}
	}
}

func TestReadsAreSpacedOutUntilTheCallerRests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			reads   throttled[int]
			count   int
			readsIn = func(span time.Duration) int {
				before := count
				for end := time.Now().Add(span); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
					_, _ = reads.get(func() (int, error) { count++; return count, nil })
				}
				return count - before
			}
		)
		readsIn(time.Minute)
		if got := readsIn(10 * maxPause); got < 9 || got > 21 {
			t.Errorf("%d reads in %s of asking", got, 10*maxPause)
		}
		time.Sleep(3 * maxPause)
		if got := readsIn(minPause + 20*time.Millisecond); got != 2 {
			t.Errorf("%d reads in the first second after a rest, want 2", got)
		}
	})
}

func TestAFailedReadGivesTheLastGoodAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var reads throttled[string]
		down := errors.New("down")
		for i, step := range []struct {
			value   string
			err     error
			want    string
			wantErr error
		}{{"", down, "", down}, {"a", nil, "a", nil}, {"", down, "a", nil}, {"b", nil, "b", nil}} {
			got, err := reads.get(func() (string, error) { return step.value, step.err })
			if got != step.want || !errors.Is(err, step.wantErr) {
				t.Errorf("read %d gave %q, %v", i, got, err)
			}
			time.Sleep(maxPause)
		}
	})
}
