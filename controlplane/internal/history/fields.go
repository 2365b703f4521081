package history

import (
	"fmt"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const maxFieldBytes = 200

// fields spell each part of a Service that decides where packets go, by its name in the API. The default is empty.
var fields = []struct {
	name  string
	spell func(*state.Spec) string
}{
	{"clusterIPs", inFamilies(func(a state.Addresses) []string { return []string{a.ClusterIP.String()} })},
	{"ports", ports},
	{"externalIPs", inFamilies(func(a state.Addresses) []string { return texts(a.ExternalIPs) })},
	{"load-balancer IPs", inFamilies(func(a state.Addresses) []string { return texts(a.LoadBalancerIPs) })},
	{"loadBalancerSourceRanges", inFamilies(func(a state.Addresses) []string {
		if a.Restricted && len(a.SourceRanges) == 0 {
			return []string{"nobody in " + state.FamilyOf(a.ClusterIP).String()}
		}
		return texts(a.SourceRanges)
	})},
	{"internalTrafficPolicy", func(s *state.Spec) string { return onlyIf(s.InternalLocal, "Local") }},
	{"externalTrafficPolicy", func(s *state.Spec) string { return onlyIf(s.ExternalLocal, "Local") }},
	{"sessionAffinity", func(s *state.Spec) string { return onlyIf(s.Affinity != 0, "ClientIP for "+s.Affinity.String()) }},
	{"healthCheckNodePort", func(s *state.Spec) string { return onlyIf(s.HealthCheckPort != 0, fmt.Sprint(s.HealthCheckPort)) }},
}

// changedFields takes nil for a Service that did not exist before.
func changedFields(before, after *objects.Service) (changes []*pb.FieldChange) {
	if before == nil {
		before = &objects.Service{}
	}
	for _, f := range fields {
		changes = appendField(changes, f.name, f.spell(&before.Spec), f.spell(&after.Spec))
	}
	return changes
}

func appendField(changes []*pb.FieldChange, name, before, after string) []*pb.FieldChange {
	if before == after {
		return changes
	}
	clip := func(text string) string {
		if len(text) > maxFieldBytes {
			return strings.ToValidUTF8(text[:maxFieldBytes-3], "") + "..."
		}
		return text
	}
	return append(changes, &pb.FieldChange{Name: name, Before: clip(before), After: clip(after)})
}

func ports(spec *state.Spec) string {
	var all []string
	for _, p := range spec.Ports {
		all = append(all, port(p.Name, p.Port, p.Protocol)+onlyIf(p.NodePort != 0, fmt.Sprintf(" on :%d", p.NodePort)))
	}
	return strings.Join(all, ", ")
}

func targetPorts(of []*objects.Slice) string {
	var all []string
	for _, slice := range of {
		for _, p := range slice.Ports {
			all = append(all, port(p.Name, p.Port, p.Protocol))
		}
	}
	slices.Sort(all)
	return strings.Join(slices.Compact(all), ", ")
}

func port(name string, number uint16, protocol state.Protocol) string {
	return strings.TrimSpace(fmt.Sprintf("%s %d/%s", name, number, strings.ToUpper(protocol.String())))
}

func inFamilies(spell func(state.Addresses) []string) func(*state.Spec) string {
	return func(spec *state.Spec) string {
		var all []string
		for _, addresses := range spec.Families {
			all = append(all, spell(addresses)...)
		}
		return strings.Join(all, ", ")
	}
}

func texts[T fmt.Stringer](values []T) (all []string) {
	for _, value := range values {
		all = append(all, value.String())
	}
	return all
}

func onlyIf(set bool, text string) string {
	if set {
		return text
	}
	return ""
}
