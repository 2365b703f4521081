// Package events writes Kubernetes Events, for the control plane and for its
// agents. It never makes a caller wait, and never floods the API server.
package events

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	eventsclient "k8s.io/client-go/kubernetes/typed/events/v1"
	"k8s.io/client-go/util/workqueue"

	"github.com/switchyard-proxy/switchyard/internal/objects"
)

const (
	perSecond = 5
	burst     = 20
	// maxWaiting is the number of Events beyond which new ones are only logged.
	maxWaiting  = 20000
	maxAttempts = 12
	maxNote     = 1024 // the API's limit
)

// Event is something to tell the owner of an object.
type Event struct {
	About          corev1.ObjectReference
	Warning        bool
	Reason, Action string
	Note           string
	// Occasion tells apart Events about one object with one reason. Those that
	// agree in it get one name, so replicas and nodes do not repeat each other.
	Occasion string
}

// AboutService refers to a Service.
func AboutService(service *objects.Service) corev1.ObjectReference {
	namespace, name := service.Name.Split()
	return corev1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: namespace, Name: name, UID: service.UID}
}

// AboutNode refers to a Node. Like the kubelet, it gives the Node's name as its UID.
func AboutNode(name string) corev1.ObjectReference {
	return corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: name, UID: types.UID(name)}
}

func (e Event) name() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q %q", e.About.Namespace, e.About.Name, e.About.UID, e.Reason, e.Occasion))
	return fmt.Sprintf("%s.%x", strings.TrimRight(e.About.Name[:min(len(e.About.Name), 200)], ".-"), sum[:8])
}

// Recorder queues Events and writes them at a bounded rate.
type Recorder struct {
	client   eventsclient.EventsV1Interface
	instance string
	log      *zap.Logger
	queue    workqueue.TypedRateLimitingInterface[string]

	mu      sync.Mutex
	waiting map[string]Event
}

// NewRecorder returns a recorder. Without a client it only logs.
func NewRecorder(client eventsclient.EventsV1Interface, instance string, log *zap.Logger) *Recorder {
	return &Recorder{
		client: client, instance: instance[:min(len(instance), 128)], log: log, waiting: map[string]Event{},
		queue: workqueue.NewTypedRateLimitingQueue(
			workqueue.NewTypedItemExponentialFailureRateLimiter[string](200*time.Millisecond, time.Minute)),
	}
}

// Record queues an Event, unless one with its name is waiting already.
func (r *Recorder) Record(e Event) {
	name := e.name()
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, known := r.waiting[name]; known {
		return
	}
	if e.Warning {
		r.log.Warn(e.Reason, zap.String("kind", e.About.Kind), zap.String("namespace", e.About.Namespace),
			zap.String("name", e.About.Name), zap.String("note", e.Note))
	}
	if r.client != nil && len(r.waiting) < maxWaiting {
		r.waiting[name] = e
		r.queue.Add(name)
	}
}

// Run writes Events until ctx ends.
func (r *Recorder) Run(ctx context.Context) {
	context.AfterFunc(ctx, r.queue.ShutDown)
	for limiter := rate.NewLimiter(perSecond, burst); limiter.Wait(ctx) == nil; {
		name, closed := r.queue.Get()
		if closed {
			break
		}
		r.deliver(ctx, name)
		r.queue.Done(name)
	}
}

func (r *Recorder) deliver(ctx context.Context, name string) {
	r.mu.Lock()
	e := r.waiting[name]
	r.mu.Unlock()
	if err := r.create(ctx, name, e); err != nil && !apierrors.IsAlreadyExists(err) {
		if !apierrors.IsInvalid(err) && r.queue.NumRequeues(name) < maxAttempts {
			r.queue.AddRateLimited(name)
			return
		}
		r.log.Warn("Giving up on an Event", zap.String("event", name), zap.Error(err))
	}
	r.queue.Forget(name)
	r.mu.Lock()
	delete(r.waiting, name)
	r.mu.Unlock()
}

func (r *Recorder) create(ctx context.Context, name string, e Event) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	object := &eventsv1.Event{
		ObjectMeta:          metav1.ObjectMeta{Name: name, Namespace: cmp.Or(e.About.Namespace, metav1.NamespaceDefault)},
		EventTime:           metav1.NowMicro(),
		ReportingController: "switchyard",
		ReportingInstance:   r.instance,
		Regarding:           e.About,
		Type:                corev1.EventTypeNormal,
		Reason:              e.Reason,
		Action:              e.Action,
		Note:                strings.ToValidUTF8(e.Note[:min(len(e.Note), maxNote)], ""),
	}
	if e.Warning {
		object.Type = corev1.EventTypeWarning
	}
	_, err := r.client.Events(object.Namespace).Create(ctx, object, metav1.CreateOptions{})
	return err
}
