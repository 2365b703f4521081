package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/trust"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// This file has those who read a node while its changes are timed: an operator and a load balancer.

// dialAsOperator connects to the trial's replica with every right.
func (t *trial) dialAsOperator(ctx context.Context, bundle []byte) error {
	const account = "operator"
	_, err := t.api.Client.RbacV1().ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: account},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: ownNamespace, Name: account}},
	}, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return err
	}
	token, err := t.api.Token(ctx, apiserver.TokenRequest{Namespace: ownNamespace, Account: account, Audience: trust.Audience})
	dial, dialErr := trust.DialOptions(bundle, func() (string, error) { return token, nil })
	if err := errors.Join(err, dialErr); err != nil {
		return err
	}
	conn, err := grpc.NewClient("passthrough:///"+t.replica.Address, append(dial, grpc.WithNoProxy())...)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	t.operator = pb.NewInspectClient(conn)
	return nil
}

// explain fails unless the node's kernel was read, and agrees with its view.
func (t *trial) explain(ctx context.Context, service string) error {
	response, err := t.operator.Explain(ctx, &pb.ExplainRequest{Node: t.node.Name, Subject: &pb.ExplainRequest_Service{Service: "default/" + service}})
	if err != nil {
		return err
	}
	if kernel := response.GetServices()[0].GetKernel(); kernel.GetError() != "" || len(kernel.GetDifferences()) > 0 {
		return fmt.Errorf("explaining %s: %v", service, kernel)
	}
	return nil
}

// startReaders asks for an explanation a second after each one ends, and checks the node's health ten times a second.
func (t *trial) startReaders(ctx context.Context) (stop func() error) {
	var readers errgroup.Group
	going, cancel := context.WithCancel(ctx)
	var explanations []float64
	readers.Go(func() error {
		for ok := true; ok; ok = pause.For(going, time.Second) {
			began := time.Now()
			if err := t.explain(ctx, cmp.Or(t.workload.explained, t.quiet.Name)); err != nil {
				return err
			}
			explanations = append(explanations, time.Since(began).Seconds())
		}
		return nil
	})
	failed := 0
	readers.Go(func() error {
		for pause.For(going, 100*time.Millisecond) {
			limited, cancel := context.WithTimeout(ctx, time.Second)
			if _, err := t.node.GetOK(limited, fmt.Sprintf("http://127.0.0.1:%d/healthz", proxy.HealthPort)); err != nil {
				failed++
			}
			cancel()
		}
		return nil
	})
	return func() error {
		cancel()
		if err := readers.Wait(); err != nil {
			return err
		}
		t.result.Figures.set(failedChecks, float64(failed))
		t.result.Figures.set(explainTime, median(explanations))
		return nil
	}
}

// timeChangesBesideReaders goes on until the agent has finished an audit.
func (t *trial) timeChangesBesideReaders(ctx context.Context) error {
	const audits = "switchyard_agent_audit_duration_seconds_count"
	stopReaders, stopChurn := t.startReaders(ctx), t.churn(ctx, t.churnRate)
	before, began, asked := t.metric(ctx, audits), time.Now(), time.Now()
	samples, err := t.timeChanges(ctx, t.randomGap(100*time.Millisecond), func(int) bool {
		if time.Since(began) < t.window || time.Since(asked) < time.Second {
			return false
		}
		asked = time.Now()
		return t.metric(ctx, audits) > before
	})
	_, churnErr := stopChurn()
	if err := errors.Join(err, churnErr, stopReaders()); err != nil {
		return err
	}
	t.recordChanges(changeBesideReaders, worstBesideReaders, samples)
	return nil
}
