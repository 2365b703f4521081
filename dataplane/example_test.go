package dataplane_test

import (
	"context"
	"log"
	"os"
	"os/signal"
	"syscall"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane"
)

// A program embeds the agent by filling in a Config and calling Run. It needs what
// the agent's own pod has: the host's network, its privileges, and its token.
func Example() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()

	config := dataplane.DefaultConfig()
	config.Node = os.Getenv("NODE_NAME")
	config.Mode = dataplane.NFTables
	config.ControlPlane = []string{"192.0.2.10:10280", "192.0.2.11:10280"}
	config.Logger = zap.Must(zap.NewProduction())

	// The rules stay in the kernel when Run returns, so traffic flows during a restart.
	if err := dataplane.Run(ctx, config); err != nil {
		log.Print(err)
	}
}
