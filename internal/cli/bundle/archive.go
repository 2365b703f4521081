// Package bundle gathers what someone else needs to understand a fault into one archive.
// It only reads, goes on past anything that it cannot get, and removes credentials.
package bundle

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"regexp"
	"strings"
	"time"
)

// The limits are of what the files hold, before compression.
const (
	MaxFileBytes  = 16 << 20
	MaxTotalBytes = 256 << 20
	// stepTimeout bounds the getting of one file.
	stepTimeout = 30 * time.Second
)

// missingFile lists what could not be had, and why.
const missingFile = "missing.txt"

// folder holds all files, so that unpacking scatters nothing.
const folder = "switchyard-bundle/"

// Archive is a tar.gz file that is being written.
type Archive struct {
	// Files counts those that it has, and Missing has a line for each that it lacks in whole or in part.
	Files   int
	Missing []string

	gzip *gzip.Writer
	tar  *tar.Writer
	room int
	err  error // of the first write that failed
}

// New returns an archive that must be closed.
func New(out io.Writer) *Archive {
	compressed := gzip.NewWriter(out)
	return &Archive{gzip: compressed, tar: tar.NewWriter(compressed), room: MaxTotalBytes}
}

// Add has get write one file. What get has written is kept even if it then fails.
func (a *Archive) Add(ctx context.Context, name string, get func(context.Context, io.Writer) error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	content := &limitedBuffer{limit: min(MaxFileBytes, a.room)}
	err := get(ctx, content)
	if content.full {
		err = fmt.Errorf("it is cut off after %d bytes, to keep within the bundle's limits", content.limit)
	}
	if err != nil {
		a.Miss(name, err)
	}
	if content.Len() > 0 {
		a.room, a.Files = a.room-content.Len(), a.Files+1
		a.write(name, content.Bytes())
	}
}

// Miss records that something could not be had.
func (a *Archive) Miss(name string, why error) {
	a.Missing = append(a.Missing, string(redact([]byte(name+": "+strings.Join(strings.Fields(why.Error()), " ")))))
}

func (a *Archive) write(name string, content []byte) {
	if content = redact(content); a.err == nil {
		// The names of nodes and pods come from elsewhere, and must not lead out of the folder.
		a.err = a.tar.WriteHeader(&tar.Header{Name: folder + path.Clean("/" + name)[1:], Mode: 0o600, Size: int64(len(content)), ModTime: time.Now()})
	}
	if a.err == nil {
		_, a.err = a.tar.Write(content)
	}
}

// Close adds the list of what is missing.
func (a *Archive) Close() error {
	a.write(missingFile, []byte(strings.Join(append(a.Missing, ""), "\n")))
	return errors.Join(a.err, a.tar.Close(), a.gzip.Close())
}

// include adds another archive's files in a folder, and takes over what that one misses.
func (a *Archive) include(ctx context.Context, prefix string, other io.Reader) error {
	decompressed, err := gzip.NewReader(other)
	if err != nil {
		return err
	}
	for files := tar.NewReader(decompressed); ; {
		header, err := files.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if name := strings.TrimPrefix(header.Name, folder); name != missingFile {
			a.Add(ctx, prefix+path.Clean("/" + name)[1:], func(_ context.Context, out io.Writer) error {
				_, err := io.Copy(out, files)
				return err
			})
			continue
		}
		list, err := io.ReadAll(io.LimitReader(files, MaxFileBytes))
		if err != nil {
			return err
		}
		for line := range strings.Lines(string(list)) {
			a.Missing = append(a.Missing, prefix+strings.TrimSpace(line))
		}
	}
}

// limitedBuffer does not embed its buffer, whose other ways to write would pass the limit by.
type limitedBuffer struct {
	buffer bytes.Buffer
	limit  int
	full   bool
}

func (b *limitedBuffer) Len() int      { return b.buffer.Len() }
func (b *limitedBuffer) Bytes() []byte { return b.buffer.Bytes() }

func (b *limitedBuffer) Write(p []byte) (int, error) {
	n, _ := b.buffer.Write(p[:min(len(p), b.limit-b.Len())])
	if n < len(p) {
		b.full = true
		return n, io.ErrShortWrite
	}
	return n, nil
}

// credentials match what Switchyard never writes itself, but an error or a user's own setting may have.
// The first group of each is kept.
var credentials = []*regexp.Regexp{
	regexp.MustCompile(`()eyJ[\w-]{8,}\.[\w.-]*`),
	regexp.MustCompile(`(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*PRIVATE KEY-----|$)`),
	regexp.MustCompile(`([Bb]earer )[\w.~+/=-]{16,}`),
	regexp.MustCompile(`(--[\w-]*(?:token|password|secret)[= ])[^\s"']+`),
	regexp.MustCompile(`(://)[^\s/@:"]+:[^\s/@"]+@`),
}

func redact(content []byte) []byte {
	for _, pattern := range credentials {
		content = pattern.ReplaceAll(content, []byte("${1}REDACTED"))
	}
	return content
}

// Get copies a page.
func Get(ctx context.Context, transport http.RoundTripper, url string, out io.Writer) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answers %s", request.URL.Path, response.Status)
	}
	_, err = io.Copy(out, response.Body)
	return err
}
