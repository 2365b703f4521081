package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/types/known/wrapperspb"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// This file has the two references for a fleet: what the API server pays when
// every node watches it, and the least that gRPC can take to tell every node anything.

const (
	referenceRounds = 10
	broadcastBytes  = 100
	broadcastMethod = "/bench.Broadcast/Follow"
)

// openAll opens so many streams, a few at a time.
func openAll(streams int, open func() error) error {
	var group errgroup.Group
	group.SetLimit(16)
	for range streams {
		group.Go(open)
	}
	return group.Wait()
}

// rounds sends one thing at a time, and waits until every stream has counted it.
func rounds(ctx context.Context, streams int, received *atomic.Int64, send func() error) error {
	for round := 1; round <= referenceRounds; round++ {
		if err := send(); err != nil {
			return err
		}
		if err := lab.Poll(ctx, func() error {
			if missing := int64(round*streams) - received.Load(); missing > 0 {
				return fmt.Errorf("%d streams lack message %d", missing, round)
			}
			return nil
		}); err != nil {
			return err
		}
	}
	return nil
}

// measureWatches has each watcher on a connection of its own, as kube-proxy's are.
// They decode nothing, and the API server gets one change at a time, since it
// could not keep up with the fleet's rate.
func (c *testbed) measureWatches(ctx context.Context, watchers int, figures figures) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	tlsConfig, err := rest.TLSConfigFor(c.api.Config)
	if err != nil {
		return err
	}
	latest, err := c.update(ctx, c.nextFlip())
	if err != nil {
		return err
	}
	var received atomic.Int64
	url := fmt.Sprintf("%s/apis/discovery.k8s.io/v1/endpointslices?watch=true&resourceVersion=%d", c.api.URL, latest.Version)
	if err := openAll(watchers, func() error {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		if err != nil {
			return err
		}
		request.Header.Set("Accept", runtime.ContentTypeProtobuf)
		transport := &http.Transport{TLSClientConfig: tlsConfig.Clone(), ForceAttemptHTTP2: true, DisableKeepAlives: true}
		response, err := transport.RoundTrip(request)
		if err == nil && response.StatusCode != http.StatusOK {
			err = errors.Join(fmt.Errorf("a watch got %s", response.Status), response.Body.Close())
		}
		if err == nil {
			go countFrames(response.Body, &received)
		}
		return err
	}); err != nil {
		return err
	}
	cpu, err := cpuDuring(c.api.Process.PID(), func() error {
		return rounds(ctx, watchers, &received, func() error {
			_, err := c.update(ctx, c.nextFlip())
			return err
		})
	})
	figures.set(watchCPU, cpu.Seconds()/float64(referenceRounds*watchers))
	return err
}

// countFrames counts a protobuf watch's events, each of which follows its length.
func countFrames(body io.ReadCloser, count *atomic.Int64) {
	defer body.Close()
	for length := make([]byte, 4); ; count.Add(1) {
		if _, err := io.ReadFull(body, length); err != nil {
			return
		}
		if _, err := io.CopyN(io.Discard, body, int64(binary.BigEndian.Uint32(length))); err != nil {
			return
		}
	}
}

// measureBroadcast runs a bare gRPC server, with TLS, in a process of its own.
func (c *testbed) measureBroadcast(ctx context.Context, streams int, figures figures) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	host, err := c.Lab.AddHost("broadcaster")
	if err != nil {
		return err
	}
	defer func() { _ = host.Remove() }()
	self, err := os.Executable()
	if err != nil {
		return err
	}
	address, bundleFile := host.Addr(proxy.GRPCPort).String(), host.Dir+"/ca.crt"
	server, err := host.Start(host.Command(self, "broadcast", address, host.Addr(proxy.HTTPPort).String(), bundleFile))
	if err != nil {
		return err
	}
	var trigger net.Conn
	if err := server.Await(ctx, func() (err error) {
		trigger, err = net.Dial("tcp", host.Addr(proxy.HTTPPort).String())
		return err
	}); err != nil {
		return err
	}
	defer trigger.Close()
	bundle, err := os.ReadFile(bundleFile)
	if err != nil {
		return err
	}
	dial, err := trust.DialOptions(bundle, func() (string, error) { return "none", nil })
	if err != nil {
		return err
	}

	var (
		received atomic.Int64
		mu       sync.Mutex
		sent     time.Time
		took     latencies
	)
	if err := openAll(streams, func() error {
		return follow(ctx, address, dial, func() {
			mu.Lock()
			defer mu.Unlock()
			took.add(time.Since(sent))
			received.Add(1)
		})
	}); err != nil {
		return err
	}
	if err := c.collectGarbage(ctx); err != nil {
		return err
	}
	cpu, err := cpuDuring(server.PID(), func() error {
		return rounds(ctx, streams, &received, func() error {
			mu.Lock()
			defer mu.Unlock()
			sent = time.Now()
			_, err := trigger.Write([]byte{'\n'})
			return err
		})
	})
	mu.Lock()
	defer mu.Unlock()
	figures.set(broadcastP99, took.quantile(0.99))
	figures.set(broadcastCPU, cpu.Seconds()/float64(referenceRounds*streams))
	return err
}

// follow returns once the server knows of the stream.
func follow(ctx context.Context, address string, dial []grpc.DialOption, arrived func()) error {
	conn, err := grpc.NewClient("passthrough:///"+address, append([]grpc.DialOption{
		grpc.WithNoProxy(), grpc.WithStaticStreamWindowSize(1 << 20), grpc.WithStaticConnWindowSize(1 << 20),
		grpc.WithReadBufferSize(1 << 10), grpc.WithWriteBufferSize(1 << 10),
	}, dial...)...)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true, ClientStreams: true}, broadcastMethod)
	if err != nil {
		return err
	}
	var message wrapperspb.BytesValue
	if err := stream.RecvMsg(&message); err != nil {
		return err
	}
	go func() {
		for stream.RecvMsg(&message) == nil {
			arrived()
		}
	}()
	return nil
}

func broadcastCommand() *cobra.Command {
	return &cobra.Command{
		Use: "broadcast ADDRESS TRIGGER-ADDRESS CA-FILE", Hidden: true, Args: cobra.ExactArgs(3),
		RunE: func(_ *cobra.Command, args []string) error { return broadcast(args[0], args[1], args[2]) },
	}
}

// broadcast sends every stream a message for each line that its trigger sends.
func broadcast(address, triggerAddress, bundleFile string) error {
	chain, key, err := cert.GenerateSelfSignedCertKey(trust.ServerName, nil, nil)
	if err != nil {
		return err
	}
	pair, err := tls.X509KeyPair(chain, key)
	if err := errors.Join(err, os.WriteFile(bundleFile, chain, 0o600)); err != nil {
		return err
	}
	var (
		mu        sync.Mutex
		followers []chan struct{}
		message   = wrapperspb.Bytes(make([]byte, broadcastBytes))
	)
	server := grpc.NewServer(grpc.Creds(credentials.NewServerTLSFromCert(&pair)), grpc.ReadBufferSize(1<<10),
		grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
			due := make(chan struct{}, 1)
			mu.Lock()
			followers = append(followers, due)
			mu.Unlock()
			for ; ; <-due {
				if err := stream.SendMsg(message); err != nil {
					return err
				}
			}
		}))
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	go func() { _ = server.Serve(listener) }()
	triggers, err := net.Listen("tcp", triggerAddress)
	if err != nil {
		return err
	}
	trigger, err := triggers.Accept()
	if err != nil {
		return err
	}
	for lines := bufio.NewScanner(trigger); lines.Scan(); {
		mu.Lock()
		for _, due := range followers {
			due <- struct{}{}
		}
		mu.Unlock()
	}
	return nil
}
