package auth

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/utils/lru"
)

const (
	// A verdict stands for this long before the API server is asked again.
	allowedFor = time.Minute
	refusedFor = 2 * time.Second
	// outageGrace is how long an old approval stands, within the token's own life, while the API server cannot be asked.
	outageGrace = time.Hour

	maxVerdicts   = 1 << 16
	maxTokenBytes = 16 << 10

	reviewsPerSecond = 1000
	reviewsAtOnce    = 32
	reviewTimeout    = 10 * time.Second
	// turnTimeout outlasts the queue when all of a replica's agents come at once. One
	// that is turned away comes back with a new handshake, which slows down the others.
	turnTimeout = time.Minute
	maxWaiting  = 25_000
	// One address that keeps showing bad tokens cannot use up everyone's reviews.
	refusalsPerSecond = 1
	refusalBurst      = 20
)

// verdict is the API server's answer about one token and permission.
type verdict struct {
	node    string
	refusal error // nil if the caller is allowed
	given   time.Time
	expires time.Time // when the token does; zero if it does not say
}

func refuse(code codes.Code, format string, args ...any) verdict {
	return verdict{refusal: status.Errorf(code, format, args...)}
}

func (v verdict) younger(age time.Duration) bool {
	return time.Since(v.given) < age && (v.refusal != nil || v.expires.IsZero() || time.Now().Before(v.expires))
}

// review asks the API server. It fails only if there is no answer.
type review func(ctx context.Context, token string) (verdict, error)

// verdicts remembers answers, and paces the questions.
type verdicts struct {
	known     *lru.Cache // of verdict
	offenders *lru.Cache // of *rate.Limiter, by address
	asking    singleflight.Group
	spawn     func(func(context.Context))
	pace      *rate.Limiter
	turns     chan struct{}
	waiting   atomic.Int64
}

func newVerdicts(spawn func(func(context.Context))) *verdicts {
	return &verdicts{
		known: lru.New(maxVerdicts), offenders: lru.New(maxVerdicts), spawn: spawn,
		pace: rate.NewLimiter(reviewsPerSecond, reviewsAtOnce), turns: make(chan struct{}, reviewsAtOnce),
	}
}

func (vs *verdicts) get(ctx context.Context, from netip.Addr, token string, permission Permission, ask review) verdict {
	if len(token) > maxTokenBytes {
		return refuse(codes.Unauthenticated, "the token is longer than %d bytes", maxTokenBytes)
	}
	sum := sha256.Sum256([]byte(token))
	key := string(sum[:]) + string(permission)
	cached, _ := vs.known.Get(key)
	old, _ := cached.(verdict)
	if old.younger(refusedFor) || (old.refusal == nil && old.younger(allowedFor)) {
		return old
	}
	cached, _ = vs.offenders.Get(from)
	allowance, offended := cached.(*rate.Limiter)
	if offended && allowance.Tokens() < 1 {
		return refuse(codes.ResourceExhausted, "too many bad tokens have come from %s; wait a second", from)
	}

	// The review outlives its caller, so that one who gives up and comes back finds the answer.
	answered := make(chan singleflight.Result, 1)
	vs.spawn(func(ctx context.Context) {
		answered <- <-vs.asking.DoChan(key, func() (any, error) {
			v, err := vs.ask(ctx, token, ask)
			if err == nil {
				vs.known.Add(key, v)
			}
			if v.refusal != nil {
				if !offended {
					allowance = rate.NewLimiter(refusalsPerSecond, refusalBurst)
					vs.offenders.Add(from, allowance)
				}
				allowance.Allow()
			}
			return v, err
		})
	})
	stands := old.refusal == nil && old.younger(outageGrace)
	// A caller whose old approval still stands does not wait long for a slow API server.
	var useOld <-chan time.Time
	if stands {
		useOld = time.After(time.Second)
	}
	select {
	case answer := <-answered:
		if answer.Err == nil {
			return answer.Val.(verdict)
		} else if !stands {
			return refuse(codes.Unavailable, "the token cannot be checked now: %v", answer.Err)
		}
	case <-useOld:
	case <-ctx.Done():
		return verdict{refusal: status.FromContextError(ctx.Err()).Err()}
	}
	return old
}

// takeTurn waits in line. The caller must end the turn.
func (vs *verdicts) takeTurn(ctx context.Context) error {
	defer vs.waiting.Add(-1)
	if vs.waiting.Add(1) > maxWaiting {
		return fmt.Errorf("%d others are waiting", maxWaiting)
	}
	ctx, cancel := context.WithTimeout(ctx, turnTimeout)
	defer cancel()
	select {
	case vs.turns <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (vs *verdicts) ask(ctx context.Context, token string, ask review) (verdict, error) {
	if err := vs.takeTurn(ctx); err != nil {
		return verdict{}, err
	}
	defer func() { <-vs.turns }()
	ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	if err := vs.pace.Wait(ctx); err != nil {
		return verdict{}, err
	}
	v, err := ask(ctx, token)
	v.given, v.expires = time.Now(), expiry(token)
	return v, err
}

// expiry returns the end of a JWT's life. It is read unverified, and used only
// to shorten the life of a verdict.
func expiry(token string) time.Time {
	var claims struct {
		Expires int64 `json:"exp"`
	}
	if parts := strings.Split(token, "."); len(parts) == 3 {
		if payload, err := base64.RawURLEncoding.DecodeString(parts[1]); err == nil && json.Unmarshal(payload, &claims) == nil && claims.Expires > 0 {
			return time.Unix(claims.Expires, 0)
		}
	}
	return time.Time{}
}
