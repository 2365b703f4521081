package view

import (
	"cmp"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// identityServices is how many of the oldest Services identify the cluster. They are
// usually "kubernetes", the DNS Service and one more, which every backup has too.
const identityServices = 3

func olderFirst(a, b *objects.Service) int {
	return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.Name, b.Name))
}

// findOldest brings v.oldest up to date after some Services have changed, and
// reports whether it may differ. Most changes need no search.
func (v *View) findOldest(changed map[state.Name]*objects.Service) bool {
	if !v.claims.options.Identify || !v.mayChangeOldest(changed) {
		return false
	}
	v.oldest = make([]*objects.Service, 0, identityServices+1)
	for _, s := range v.services {
		if s.object == nil || s.object.UID == "" {
			continue
		}
		if i, _ := slices.BinarySearchFunc(v.oldest, s.object, olderFirst); i < identityServices {
			v.oldest = slices.Insert(v.oldest, i, s.object)[:min(len(v.oldest)+1, identityServices)]
		}
	}
	return true
}

func (v *View) mayChangeOldest(changed map[state.Name]*objects.Service) bool {
	if len(v.oldest) < identityServices {
		return v.oldest == nil || len(changed) > 0
	}
	for name, s := range changed {
		if slices.ContainsFunc(v.oldest, func(old *objects.Service) bool { return old.Name == name }) ||
			(s != nil && olderFirst(s, v.oldest[identityServices-1]) < 0) {
			return true
		}
	}
	return false
}

func (v *View) identity() *pb.ClusterIdentity {
	if !v.claims.options.Identify {
		return nil
	}
	identity := &pb.ClusterIdentity{}
	for _, s := range v.oldest {
		identity.ServiceUids = append(identity.ServiceUids, string(s.UID))
	}
	return identity
}
