package guard

import (
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// An outage is at least minEmptied Services, and one in outageShare of those that had endpoints,
// losing them all within outageWindow. It lasts while that many stay empty, for at most maxOutage.
const (
	minEmptied   = 5
	outageShare  = 10
	outageWindow = 2 * time.Minute
	maxOutage    = time.Hour
	maxExamples  = 5
)

// outage goes by what the API says, whatever is held. It holds nothing itself.
type outage struct {
	// serving counts the Services with endpoints, and emptied says when others lost their last.
	serving int
	emptied map[state.Name]time.Time
	began   time.Time // zero unless there is one
}

func (o *outage) follow(name state.Name, s *service, servedBefore bool, now time.Time) {
	if servedBefore {
		o.serving--
	}
	switch {
	case s.serves():
		o.serving++
		delete(o.emptied, name)
	case s.object == nil:
		delete(o.emptied, name)
	case servedBefore:
		o.emptied[name] = now
	}
}

// judge reports whether an outage has begun. It begins one only on a call that passes the
// time, since the slices of a namespace that is deleted may go just before its Services.
func (o *outage) judge(now time.Time, timePasses bool) (began bool) {
	large := func(emptied int) bool { return emptied >= minEmptied && emptied*outageShare >= o.serving+emptied }
	switch {
	case !o.began.IsZero():
		if !large(len(o.emptied)) || now.Sub(o.began) > maxOutage {
			o.began = time.Time{}
		}
	case timePasses:
		settled := 0
		for name, at := range o.emptied {
			if age := now.Sub(at); age > outageWindow {
				delete(o.emptied, name)
			} else if age >= noticeDelay {
				settled++
			}
		}
		if began = large(settled); began {
			o.began = now
		}
	}
	return began
}

// describe returns nil if there is no outage.
func (o *outage) describe(now time.Time) *pb.Outage {
	if o.began.IsZero() {
		return nil
	}
	described := &pb.Outage{Services: uint32(len(o.emptied)), OutOf: uint32(o.serving + len(o.emptied)), Age: durationpb.New(now.Sub(o.began))}
	for _, name := range slices.Sorted(maps.Keys(o.emptied))[:min(len(o.emptied), maxExamples)] {
		described.Examples = append(described.Examples, string(name))
	}
	return described
}
