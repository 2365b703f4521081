package bundle

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func unpack(t *testing.T, fill func(*Archive)) (packed []byte, files map[string]string) {
	t.Helper()
	var out bytes.Buffer
	archive := New(&out)
	fill(archive)
	err := archive.Close()
	decompressed, gzipErr := gzip.NewReader(bytes.NewReader(out.Bytes()))
	if err := errors.Join(err, gzipErr); err != nil {
		t.Fatal(err)
	}
	files = map[string]string{}
	for reader := tar.NewReader(decompressed); ; {
		header, err := reader.Next()
		if err != nil {
			return out.Bytes(), files
		}
		content, _ := io.ReadAll(reader)
		files[strings.TrimPrefix(header.Name, folder)] = string(content)
	}
}

func text(content string, err error) func(context.Context, io.Writer) error {
	return func(_ context.Context, out io.Writer) error {
		_, writeErr := io.WriteString(out, content)
		return errors.Join(writeErr, err)
	}
}

func TestNoCredentialGetsIn(t *testing.T) {
	for _, line := range []string{
		"token eyJhbGciOiJSUzI1NiJ9.hunter2.c2ln rejected", "Authorization: Bearer abcdef.0123456789hunter2", `"--token=hunter2"`, "--db-password hunter2",
		"https://admin:hunter2@proxy.example:3128", "-----BEGIN EC PRIVATE KEY-----\nhunter2\n-----END EC PRIVATE KEY-----", "-----BEGIN PRIVATE KEY-----\nhunter2",
	} {
		_, files := unpack(t, func(a *Archive) { a.Add(t.Context(), "log", text(line, errors.New(line))) })
		if all := files["log"] + files[missingFile]; strings.Contains(all, "hunter2") || strings.Count(all, "REDACTED") != 2 {
			t.Errorf("%q gave %q", line, files)
		}
	}
	const harmless = "--token-file=/var/run/token https://10.0.0.1:6443/api"
	if got := string(redact([]byte(harmless))); got != harmless {
		t.Errorf("%q became %q", harmless, got)
	}
	pod := corev1.PodSpec{Containers: []corev1.Container{{Env: []corev1.EnvVar{{Name: "API_KEY", Value: "hunter2"}, {Name: "GOGC", Value: "20"}}}}}
	if env := template(corev1.PodTemplateSpec{Spec: pod}).Spec.Containers[0].Env; env[0].Value != "REDACTED" || env[1].Value != "20" {
		t.Errorf("the variables are %v", env)
	}
}

func TestWhatIsCutOffOrLackingIsListed(t *testing.T) {
	inner, _ := unpack(t, func(a *Archive) {
		a.room = 10
		a.Add(t.Context(), "../../long", text("0123456789 and more", nil))
		a.Add(t.Context(), "refused", text("", errors.New("forbidden")))
	})
	_, files := unpack(t, func(a *Archive) {
		if err := a.include(t.Context(), "nodes/a/", bytes.NewReader(inner)); err != nil {
			t.Fatal(err)
		}
	})
	missing := files[missingFile]
	if len(files) != 2 || files["nodes/a/long"] != "0123456789" || !strings.Contains(missing, "long: it is cut off after 10 bytes") || !strings.Contains(missing, "nodes/a/refused: forbidden") {
		t.Errorf("got %q", files)
	}
}
