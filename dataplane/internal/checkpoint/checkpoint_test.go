package checkpoint

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"hash/crc32"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// sample uses every field of every record, and has one that is unknown.
func sample() *Checkpoint {
	addr, prefix := netip.MustParseAddr, netip.MustParsePrefix
	endpoint := func(role state.Role, target string) []state.Record {
		return []state.Record{state.Endpoint{PortName: "dns", Role: role, Target: netip.MustParseAddrPort(target), Draining: role == state.RoleLocal}.Encode()}
	}
	header := state.Spec{
		Ports: []state.PortSpec{{Name: "dns", Protocol: state.UDP, Port: 53, NodePort: 30053}},
		Families: []state.Addresses{{
			ClusterIP: addr("10.96.0.10"), ExternalIPs: []netip.Addr{addr("192.0.2.1")}, LoadBalancerIPs: []netip.Addr{addr("192.0.2.2")},
			Restricted: true, SourceRanges: []netip.Prefix{prefix("198.51.100.0/24")}, HostIPs: []netip.Addr{addr("192.0.2.1")},
		}, {ClusterIP: addr("fd00:96::a")}},
		InternalLocal: true, ExternalLocal: true, Affinity: time.Hour, HealthCheckPort: 30054,
		Conflicts: []state.Socket{{Addr: addr("192.0.2.1"), Protocol: state.UDP, Port: 53}},
	}
	node := state.Node{Name: "node-a", Zone: "east", Addrs: []netip.Addr{addr("192.0.2.10")}, PodCIDRs: []netip.Prefix{prefix("10.244.1.0/24")}, Eligible: true}
	const name, unknownField = "kube-system/dns", "\xf8\x07\x01"
	v := &state.View{}
	put := func(level state.Level, name state.Name, header state.Record, endpoints ...[]state.Record) {
		v[level].Put(name, state.NewEntry(name, header, slices.Concat(endpoints...)))
	}
	put(state.Cluster, state.Unnamed, state.EncodeCluster([]netip.Prefix{prefix("10.96.0.0/16")}, nil))
	put(state.Cluster, name, header.Encode()+unknownField,
		endpoint(state.RoleCluster, "10.244.2.2:53"), endpoint(state.RoleCluster, "[fd00:244::2]:53"), endpoint(state.RoleStillServing, "10.244.1.2:53"))
	put(state.Zone, name, "", endpoint(state.RoleCluster, "10.244.2.2:53"))
	put(state.Own, state.Unnamed, node.Encode())
	put(state.Own, name, "", endpoint(state.RoleLocal, "10.244.1.2:53"))
	return &Checkpoint{Node: "node-a", View: v, Versions: state.Versions{Services: 1, Slices: 2, Nodes: 3}, Replicas: []string{"192.0.2.20:10280"}}
}

func expectSample(t *testing.T, got *Checkpoint, err error) {
	t.Helper()
	want := sample()
	if err != nil || got == nil {
		t.Fatalf("got %v, %v", got, err)
	}
	if got.Node != want.Node || got.Versions != want.Versions || !slices.Equal(got.Replicas, want.Replicas) || got.View.Digests() != want.View.Digests() {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func open(dir string) *Store { return NewStore(dir, "node-a") }

// The files in testdata were written by released agents, and are never rewritten.
func TestEveryReleasedFormatOpens(t *testing.T) {
	content, err := os.ReadFile("testdata/format-1")
	if err != nil {
		t.Fatal(err)
	}
	got, err := Decode(content)
	expectSample(t, got, err)
}

func TestSavedCheckpointLoads(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	if got, err := open(dir).Load(); got != nil || err != nil {
		t.Fatalf("before any save: got %v, %v", got, err)
	}
	if _, err := open(dir).Save(sample()); err != nil {
		t.Fatal(err)
	}
	got, err := open(dir).Load()
	expectSample(t, got, err)
}

func TestTheLastKnownNodeFollowsWhatTheFirstReleaseReads(t *testing.T) {
	saved := sample()
	saved.View[state.Cluster], saved.View[state.Zone] = state.Layer{}, state.Layer{}
	saved.View[state.Own].Put("kube-system/dns", nil) // one entry has only one order
	without := saved.Encode()
	saved.LastNode = saved.View[state.Own].Get(state.Unnamed)
	with := saved.Encode()
	if !bytes.HasPrefix(with, without[:len(without)-sha256.Size]) {
		t.Error("the Node changes the messages before it")
	}
	if got, err := Decode(with); err != nil || got.LastNode.Digest() != saved.LastNode.Digest() {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestEveryCutAndFlippedBitIsNoticed(t *testing.T) {
	content := sample().Encode()
	for i := range content {
		flipped := bytes.Clone(content)
		flipped[i] ^= 1 << (i % 8)
		for _, damaged := range [][]byte{content[:i], flipped} {
			if _, err := Decode(damaged); err == nil {
				t.Fatalf("damage at byte %d went unnoticed", i)
			}
		}
	}
}

func TestUnusableCheckpointIsKeptAside(t *testing.T) {
	newer, others := sample().Encode(), sample()
	newer[len(magic)+3]++
	others.Node = "node-b"
	for cause, content := range map[string][]byte{
		"format 2": newer, `node "node-b"`: others.Encode(), "torn": sample().Encode()[:100], "not a checkpoint": {},
	} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, checkpointName), content, 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := open(dir).Load(); got != nil || err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, %v; want an error about %s", got, err, cause)
		}
		if kept, err := os.ReadFile(filepath.Join(dir, setAsideName)); err != nil || !bytes.Equal(kept, content) {
			t.Errorf("%s: the file was not kept: %v", cause, err)
		}
	}
}

func TestMarkerLastsUntilReboot(t *testing.T) {
	dir, want := t.TempDir(), Marker{sample().Versions, sample().View.Digests(), "nftables", false}
	if open(dir).Marker() != nil {
		t.Error("an empty marker is believed")
	}
	if err := open(dir).SetMarker(want); err != nil {
		t.Fatal(err)
	}
	if got := open(dir).Marker(); got == nil || *got != want {
		t.Errorf("got %v, want %v", got, want)
	}
	rebooted := open(dir)
	rebooted.boot[0]++
	if rebooted.Marker() != nil {
		t.Error("a marker from before a reboot is believed")
	}
}

func TestHowFarACheckpointMayBeUsed(t *testing.T) {
	saved, newer := sample(), state.Versions{Services: 4, Slices: 5, Nodes: 6}
	same := func(mode string) *Marker { return &Marker{newer, saved.View.Digests(), mode, false} }
	other := func(mode string) *Marker { return &Marker{newer, state.Digests{}, mode, false} }
	void := func(mode string) *Marker { return &Marker{newer, saved.View.Digests(), mode, true} }
	for _, c := range []struct {
		name       string
		saved      *Checkpoint
		marker     *Marker
		hasRules   bool
		origin     desired.Origin
		versions   state.Versions
		unknownAge bool
	}{
		{"first start", nil, nil, false, desired.NoView, state.Versions{}, false},
		{"the state folder was lost", nil, nil, true, desired.NoView, state.Versions{}, true},
		{"crash before the first save", nil, other("nftables"), true, desired.NoView, newer, false},
		{"clean restart", saved, same("nftables"), true, desired.CurrentCheckpoint, newer, false},
		{"clean restart into another mode", saved, same("ipvs"), false, desired.CurrentCheckpoint, newer, false},
		{"crash after a change", saved, other("nftables"), true, desired.OutdatedCheckpoint, newer, false},
		{"crash, and then another mode", saved, other("ipvs"), false, desired.SupersededCheckpoint, newer, false},
		{"reboot", saved, nil, false, desired.OutdatedCheckpoint, saved.Versions, false},
		{"the marker could not be written", saved, void("nftables"), true, desired.OutdatedCheckpoint, saved.Versions, true},
		{"that, and then another mode", saved, void("ipvs"), false, desired.SupersededCheckpoint, saved.Versions, true},
		{"the marker was lost", saved, nil, true, desired.OutdatedCheckpoint, saved.Versions, true},
	} {
		got := Assess(c.saved, c.marker, "nftables", c.hasRules)
		if got.Origin != c.origin || got.Versions != c.versions || got.RulesOfUnknownAge != c.unknownAge {
			t.Errorf("%s: got origin %d, %v and %t; want %d, %v and %t", c.name, got.Origin, got.Versions, got.RulesOfUnknownAge, c.origin, c.versions, c.unknownAge)
		}
		if c.saved != nil && (got.View != saved.View || !slices.Equal(got.Replicas, saved.Replicas)) {
			t.Errorf("%s: the view or the replicas were dropped", c.name)
		}
	}
}

// FuzzMarker tries each input as it is, and with a right checksum.
func FuzzMarker(f *testing.F) {
	var boot bootID
	whole := Marker{sample().Versions, sample().View.Digests(), "nftables", false}.encode(boot)
	f.Add(whole[:len(whole)-crc32.Size])
	f.Add(append(bytes.Clone(whole[:len(whole)-1]), ^whole[len(whole)-1]))
	f.Fuzz(func(t *testing.T, input []byte) {
		for _, encoded := range [][]byte{input, binary.BigEndian.AppendUint32(bytes.Clone(input), crc32.ChecksumIEEE(input))} {
			if marker := decodeMarker(encoded, boot); marker != nil && !bytes.Equal(marker.encode(boot), encoded) {
				t.Fatalf("%x is believed, but is not how %v is written", encoded, marker)
			}
		}
	})
}

// FuzzDecode gives each input a right checksum, so that the fuzzer gets past it.
func FuzzDecode(f *testing.F) {
	content := sample().Encode()
	f.Add(content[:len(content)-sha256.Size])
	f.Fuzz(func(t *testing.T, body []byte) {
		sum := sha256.Sum256(body)
		c, err := Decode(append(body, sum[:]...))
		if err != nil {
			return
		}
		if again, err := Decode(c.Encode()); err != nil || again.View.Digests() != c.View.Digests() {
			t.Fatalf("what was read does not survive being saved: %v", err)
		}
	})
}
