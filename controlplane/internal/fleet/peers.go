package fleet

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	peerTimeout = 3 * time.Second
	// failingPeerTimeout is how long a caller waits for a replica that failed last time.
	failingPeerTimeout = 250 * time.Millisecond
)

// Peers is the other replicas, and what they last said of their nodes.
type Peers struct {
	// Instance tells this process from any other, whatever their names and addresses.
	Instance    string
	fleet       *Fleet
	self        func() *pb.ReplicaStatus
	dialOptions func() ([]grpc.DialOption, error)
	spawn       Spawn

	mu    sync.Mutex
	peers map[string]*peer // by address
	// wanted is how many replicas the Deployment asks for, this one included.
	wanted     int
	deployment state.Name
}

type peer struct {
	asking chan struct{} // closed when the call under way ends; nil if there is none
	err    error         // of the last call
	last   peerReport    // of the last call that succeeded
}

// peerReport is what one replica said of itself and its nodes. It is immutable.
type peerReport struct {
	instance string
	replica  *pb.ReplicaStatus
	byName   map[string]*pb.NodeStatus
	asked    time.Time
}

// NewPeers returns no peers. The function self returns this replica's own state.
func NewPeers(fleet *Fleet, self func() *pb.ReplicaStatus, dialOptions func() ([]grpc.DialOption, error), spawn Spawn) *Peers {
	return &Peers{Instance: rand.Text(), fleet: fleet, self: self, dialOptions: dialOptions, spawn: spawn, peers: map[string]*peer{}}
}

// Self returns this replica's status.
func (p *Peers) Self() *pb.ReplicaStatus {
	self := p.self()
	self.Name, self.Streams, self.Propagation = p.fleet.replica, uint32(p.fleet.Streams()), p.fleet.propagation.recent()
	return self
}

// Set gives the replicas' addresses. This replica's may be among them.
func (p *Peers) Set(addresses []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.peers, func(address string, _ *peer) bool { return !slices.Contains(addresses, address) })
	for _, address := range addresses {
		if p.peers[address] == nil {
			p.peers[address] = &peer{}
		}
	}
}

// SetWanted says how many replicas a Deployment wants; 0 if that is not known.
func (p *Peers) SetWanted(deployment state.Name, wanted int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.deployment, p.wanted = deployment, wanted
}

// Others returns the addresses that are not known to be this replica's own.
func (p *Peers) Others() (addresses []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for address, peer := range p.peers {
		if peer.last.instance != p.Instance {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

// Reachable returns what each other replica said of itself, if it answered when it was last asked.
func (p *Peers) Reachable() (replicas []*pb.ReplicaStatus) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for address, peer := range p.peers {
		if peer.err == nil && peer.last.replica != nil && peer.last.instance != p.Instance {
			replicas = append(replicas, peer.status(address))
		}
	}
	return replicas
}

// Call runs f with a client of the replica at an address. Each call has its own
// connection, so it never waits out a back-off and always uses the current CA.
func (p *Peers) Call(address string, f func(pb.PeerClient) error) error {
	options, err := p.dialOptions()
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient("passthrough:///"+address, append(options, grpc.WithNoProxy())...)
	if err != nil {
		return err
	}
	defer conn.Close()
	return f(pb.NewPeerClient(conn))
}

// Refresh asks each other replica about its nodes. Callers share calls that are under way.
func (p *Peers) Refresh(ctx context.Context) {
	var healthy, failing []chan struct{}
	p.mu.Lock()
	for address, peer := range p.peers {
		if peer.last.instance == p.Instance {
			continue
		}
		if peer.asking == nil {
			peer.asking = make(chan struct{})
			p.spawn(func(ctx context.Context) { p.ask(ctx, address, peer) })
		}
		if peer.err == nil {
			healthy = append(healthy, peer.asking)
		} else {
			failing = append(failing, peer.asking)
		}
	}
	p.mu.Unlock()
	briefly, cancel := context.WithTimeout(ctx, failingPeerTimeout)
	defer cancel()
	await(ctx, healthy)
	await(briefly, failing)
}

func await(ctx context.Context, calls []chan struct{}) {
	for _, ended := range calls {
		select {
		case <-ended:
		case <-ctx.Done():
		}
	}
}

func (p *Peers) ask(ctx context.Context, address string, peer *peer) {
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	report := peerReport{asked: time.Now(), byName: map[string]*pb.NodeStatus{}}
	err := p.Call(address, func(client pb.PeerClient) error {
		stream, err := client.ListOwn(ctx, &pb.ListOwnRequest{Caller: p.Instance})
		for err == nil {
			var part *pb.ListOwnResponse
			if part, err = stream.Recv(); part.GetReplica() != nil {
				report.instance, report.replica = part.GetInstance(), part.GetReplica()
			}
			for _, node := range slices.Concat(part.GetNodes(), part.GetShadows()) {
				report.byName[node.GetName()] = node
			}
		}
		if errors.Is(err, io.EOF) && report.replica != nil {
			return nil
		}
		return errors.New(status.Convert(err).Message())
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	if peer.err = err; err == nil {
		peer.last = report
	}
	close(peer.asking)
	peer.asking = nil
}
