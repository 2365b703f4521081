package stream

import (
	"context"
	"net"
	"testing"
	"testing/synctest"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/internal/trust"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// askingReplica puts one question on each stream.
type askingReplica struct{ pb.UnimplementedFeedServer }

func (askingReplica) Watch(stream pb.Feed_WatchServer) error {
	err := stream.Send(&pb.WatchResponse{Question: &pb.Question{ReadKernel: true}})
	<-stream.Context().Done()
	return err
}

// slowReporter stands for a reading of the kernel that cannot be interrupted.
type slowReporter struct{ began, release chan struct{} }

func (slowReporter) Report() *pb.Report { return &pb.Report{} }

func (r slowReporter) Answer(context.Context, *pb.Question) (*pb.Answer, error) {
	close(r.began)
	<-r.release
	return &pb.Answer{}, nil
}

func TestRunWaitsForAnAnswerThatIsUnderWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener, server := bufconn.Listen(1<<16), grpc.NewServer()
		pb.RegisterFeedServer(server, askingReplica{})
		go func() { _ = server.Serve(listener) }()
		defer server.Stop()

		reporter := slowReporter{make(chan struct{}), make(chan struct{})}
		client := New(desired.New(desired.Snapshot{}, desired.Options{}), reporter, Options{
			Addresses: []string{"replica:1"}, Log: zap.NewNop(),
			DialOptions: func(context.Context) ([]grpc.DialOption, error) {
				dial := func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }
				return append(trust.InsecureDialOptions(), grpc.WithContextDialer(dial)), nil
			},
		})
		ctx, cancel := context.WithCancel(t.Context())
		returned := make(chan struct{}, 1)
		go func() {
			client.Run(ctx)
			returned <- struct{}{}
		}()
		<-reporter.began
		cancel()
		if synctest.Wait(); len(returned) > 0 {
			t.Error("Run returned while a question was being answered")
		}
		close(reporter.release)
		<-returned
	})
}
