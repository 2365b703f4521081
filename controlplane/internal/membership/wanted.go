// Package membership is what a replica reads and writes in the API about the set
// of replicas: how many are wanted, and where it can be found while no controller
// says so. It touches only the replicas' own Deployment and bootstrap slices, and
// does nothing where those are absent.
package membership

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	appsclient "k8s.io/client-go/kubernetes/typed/apps/v1"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// deploymentSuffix, after the Service's name, names the replicas' Deployment.
	deploymentSuffix = "-controlplane"

	requestTimeout = 5 * time.Second
	scalePeriod    = 3 * time.Second
	// maxRetryPause is the pause reached between requests that keep being refused.
	maxRetryPause = time.Minute
)

// FollowScale tells report how many replicas their Deployment wants, until ctx
// ends. That is 0 if there is no such Deployment, or no right to read its scale.
// While the API server is away, the last report stands.
func FollowScale(ctx context.Context, client appsclient.DeploymentsGetter, service state.Name, report func(deployment state.Name, wanted int)) {
	namespace, name := service.Split()
	name += deploymentSuffix
	for gap := time.Duration(0); pause.For(ctx, gap); {
		limited, cancel := context.WithTimeout(ctx, requestTimeout)
		scale, err := client.Deployments(namespace).GetScale(limited, name, metav1.GetOptions{})
		cancel()
		switch {
		case err == nil:
			report(state.NewName(namespace, name), int(scale.Spec.Replicas))
			gap = scalePeriod
		case apierrors.IsNotFound(err) || apierrors.IsForbidden(err):
			report(state.NewName(namespace, name), 0)
			gap = min(2*gap+scalePeriod, maxRetryPause)
		default:
			gap = scalePeriod
		}
	}
}
