package manifests

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/switchyard-proxy/switchyard/internal/documents"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// maxFileSize is several times kubectl's dump of 50,000 Services and their slices.
	maxFileSize documents.MiB = 1024
	// maxWarnings keeps such a dump from flooding the log.
	maxWarnings = 100
)

// findManifests returns the files to read, sorted, and the folders they may
// appear in. It skips names that start with a dot, which editors and ConfigMaps use.
func findManifests(root string) (paths, folders []string, _ error) {
	info, err := os.Stat(root)
	if err != nil {
		return nil, nil, err
	}
	if !info.IsDir() {
		return []string{root}, []string{filepath.Dir(root)}, nil
	}
	// The separator makes the walk enter a root that is a link.
	start := root + string(filepath.Separator)
	err = filepath.WalkDir(start, func(path string, entry fs.DirEntry, err error) error {
		hidden := path != start && entry != nil && strings.HasPrefix(entry.Name(), ".")
		switch {
		case hidden && entry.IsDir():
			return filepath.SkipDir
		case err != nil:
			return err
		case entry.IsDir():
			folders = append(folders, path)
		case hidden:
		// A link to a folder is not followed, since it could form a loop. It is listed to be warned of.
		case slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(path))), linksToFolder(path, entry):
			paths = append(paths, path)
		}
		return nil
	})
	slices.Sort(paths)
	return paths, folders, err
}

func linksToFolder(path string, entry fs.DirEntry) bool {
	if entry.Type() != fs.ModeSymlink {
		return false
	}
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// manifest is one file.
type manifest struct {
	path         string
	content      objects.Batch // its last good content
	read         fs.FileInfo   // the version last read, good or not
	err          error         // what is wrong with that version
	missingSince time.Time
	// named says that --manifests names this very file.
	named bool
	// piped says that it came through a pipe, and so cannot be read again.
	piped bool
	// selecting has its Services whose slices a controller would make.
	selecting []state.Name
}

func newBatch() objects.Batch {
	return objects.Batch{
		Services: map[state.Name]*objects.Service{}, Slices: map[state.Name]*objects.Slice{},
		Nodes: map[string]*objects.Node{}, ServiceCIDRs: map[string]*objects.ServiceCIDR{},
	}
}

var (
	errBeingWritten = errors.New("it is still being written")
	errEmptied      = errors.New("it is empty, as if half saved; if it is to have no objects, delete it or leave a comment in it")
)

// refresh reads the file if it has changed, and reports whether it has new content.
func (m *manifest) refresh(ctx context.Context, agents labels.Selector, log *zap.Logger) bool {
	if info, err := os.Stat(m.path); m.piped || (err == nil && m.read != nil && sameVersion(info, m.read)) {
		return false
	}
	previous := m.err
	decoded, err := m.decode(ctx)
	if m.err = err; err != nil {
		switch {
		case previous != nil && previous.Error() == err.Error():
		case m.failure() == nil:
			log.Warn("A file is passed over", zap.String("file", m.path), zap.String("why", err.Error()))
		default:
			log.Error("Cannot use a manifest; its last good state stays", zap.String("file", m.path), zap.Error(err))
		}
		return false
	}
	warnOfEach(log.With(zap.String("file", m.path)), "Part of a manifest is ignored", "what", decoded.Warnings)
	m.content, m.selecting = newBatch(), nil
	for _, o := range decoded.Services {
		name := state.NewName(o.Namespace, o.Name)
		m.content.Services[name] = objects.NewService(o)
		if len(o.Spec.Selector) > 0 {
			m.selecting = append(m.selecting, name)
		}
	}
	for _, o := range decoded.Slices {
		m.content.Slices[state.NewName(o.Namespace, o.Name)] = objects.NewSlice(o)
	}
	for _, o := range decoded.Nodes {
		m.content.Nodes[o.Name] = objects.NewNode(o, agents)
	}
	for _, o := range decoded.ServiceCIDRs {
		m.content.ServiceCIDRs[o.Name] = objects.NewServiceCIDR(o)
	}
	log.Info("Read a manifest", zap.String("file", m.path), zap.Int("services", len(decoded.Services)),
		zap.Int("endpointSlices", len(decoded.Slices)), zap.Int("nodes", len(decoded.Nodes)))
	return true
}

func warnOfEach[S ~string](log *zap.Logger, message, key string, all []S) {
	for _, one := range all[:min(len(all), maxWarnings)] {
		log.Warn(message, zap.String(key, string(one)))
	}
	if len(all) > maxWarnings {
		log.Warn(message, zap.Int("more", len(all)-maxWarnings))
	}
}

// failure returns what is wrong with the file, unless it is no manifest at all.
// One that has had objects is a manifest, whatever it has turned into.
func (m *manifest) failure() error {
	objectCount := len(m.content.Services) + len(m.content.Slices) + len(m.content.Nodes) + len(m.content.ServiceCIDRs)
	if _, foreign := errors.AsType[foreignError](m.err); foreign && !m.named && objectCount == 0 {
		return nil
	}
	return m.err
}

func (m *manifest) decode(ctx context.Context) (*apiObjects, error) {
	m.read = nil
	if m.piped = m.named && documents.IsPipe(m.path); m.piped {
		content, err := documents.ReadPipe(ctx, m.path, maxFileSize)
		if err != nil {
			return nil, err
		}
		return decodeFile(m.path, content)
	}
	file, err := documents.Open(m.path)
	if errors.Is(err, documents.ErrNotRegular) {
		return nil, foreignError{err}
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	before, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if openForWriting(file) {
		return nil, errBeingWritten
	}
	content, err := documents.ReadAll(file, maxFileSize)
	if err != nil {
		return nil, err
	}
	if after, err := file.Stat(); err != nil || !sameVersion(before, after) {
		return nil, errBeingWritten
	}
	m.read = before
	return decodeFile(m.path, content)
}

func sameVersion(a, b fs.FileInfo) bool {
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

// openForWriting reports whether a writer has the file open. Half a file can be
// valid YAML, so its content cannot tell; but the kernel then refuses a read
// lease. On a file system without leases it reports false.
func openForWriting(file *os.File) bool {
	_, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if err == nil {
		_, _ = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
	}
	return errors.Is(err, unix.EAGAIN)
}
