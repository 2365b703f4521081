package checkpoint

import (
	"os"
	"path/filepath"
	"testing"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

type fakeNotice struct{ mode string }

func (n *fakeNotice) Read() string { return n.mode }

func (n *fakeNotice) Post(mode string) error {
	n.mode = mode
	return nil
}

func TestTheMarkerIsVoidOnlyUntilTheFolderWorksAgain(t *testing.T) {
	dir, notice := filepath.Join(t.TempDir(), "state"), &fakeNotice{}
	start := func() *Keeper { return NewKeeper(open(dir), notice, "nftables", zap.NewNop(), nil) }
	keeper := start()
	from := desired.New(desired.Snapshot{}, desired.Options{WriteAhead: keeper.WriteAhead})
	// A file in the folder's place fails every write, even root's.
	if err := os.WriteFile(dir, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for version := range uint64(2) {
		if err := from.Accept(from.View().Begin(), 1, state.Versions{Services: version + 1}); err != nil {
			t.Fatal(err)
		}
	}
	if _, saved := keeper.save(from); saved || notice.mode != "nftables" {
		t.Fatalf("with no folder, saved is %t and the notice is %q", saved, notice.mode)
	}

	if err := os.Remove(dir); err != nil {
		t.Fatal(err)
	}
	keeper.save(from)
	if got := start().Restore(func() bool { return true }); got.Origin != desired.CurrentCheckpoint || got.Versions.Services != 2 {
		t.Errorf("after a save, the next start has %+v and the notice %q", got, notice.mode)
	}
}
