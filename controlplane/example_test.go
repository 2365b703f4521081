package controlplane_test

import (
	"context"
	"log"
	"os"
	"os/signal"

	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/switchyard-proxy/switchyard/controlplane"
)

// A controller that already watches the cluster can run a replica on its own
// client and informers, so that the API server serves no further watches of them.
func Example() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()

	restConfig, err := rest.InClusterConfig()
	if err != nil {
		log.Print(err)
		return
	}
	client := kubernetes.NewForConfigOrDie(restConfig)
	factory := informers.NewSharedInformerFactory(client, 0)

	config := controlplane.DefaultConfig()
	config.Client = client
	config.ServiceInformer = factory.Core().V1().Services().Informer()
	config.EndpointSliceInformer = factory.Discovery().V1().EndpointSlices().Informer()
	config.NodeInformer = factory.Core().V1().Nodes().Informer()
	factory.Start(ctx.Done())

	// Run returns once ctx has ended and the replica has let its agents go.
	if err := controlplane.Run(ctx, config); err != nil {
		log.Print(err)
	}
}
