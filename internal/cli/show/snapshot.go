package show

import (
	"fmt"
	"strings"

	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Snapshot prints a node's Services. Each line names its Service, and none
// depends on another Service or on the node's name, so that diff and grep work.
func (p Printer) Snapshot(view *pb.GetSnapshotResponse) error {
	return render(p, view, func(p *page, view *pb.GetSnapshotResponse) {
		for i, service := range view.GetServices() {
			if i > 0 && service.GetName() != view.GetServices()[i-1].GetName() {
				p.line("")
			}
			p.service(service)
		}
	})
}

func (p *page) service(s *pb.ServiceView) {
	label := func(port *pb.PortView) string { return strings.TrimSuffix(s.GetName()+":"+port.GetName(), ":") }
	width := 0
	for _, port := range s.GetPorts() {
		width = max(width, len(label(port)))
	}
	facts := func(port *pb.PortView, kind string, values ...string) {
		for _, value := range values {
			p.line("%s  %-14s  %s", p.paint(faint, fmt.Sprintf("%-*s  %s", width, label(port), s.GetFamily())), kind, value)
		}
	}
	if s.GetInternalTrafficPolicy() == "Local" {
		facts(nil, "policy", "internalTrafficPolicy=Local")
	}
	if s.GetExternalTrafficPolicy() == "Local" {
		facts(nil, "policy", "externalTrafficPolicy=Local")
	}
	if s.GetAffinity() != nil {
		facts(nil, "affinity", s.GetAffinity().AsDuration().String())
	}
	if port := s.GetHealthCheckNodePort(); port != 0 {
		facts(nil, "health-check", fmt.Sprint(":", port))
	}
	if s.GetRestricted() {
		facts(nil, "admits", orElse(s.GetSourceRanges(), "nobody")...)
	}
	for _, port := range s.GetPorts() {
		for _, frontend := range port.GetFrontends() {
			facts(port, frontend.GetKind(), socket(frontend.GetAddress(), port.GetProtocol()))
		}
		if hints := map[pb.Layer]string{pb.Layer_LAYER_ZONE: "zone", pb.Layer_LAYER_NODE: "node"}[port.GetSelectedBy()]; hints != "" {
			facts(port, "selected-by", hints+" hints")
		}
		facts(port, "endpoint", orElse(port.GetClusterEndpoints(), "none")...)
		facts(port, "local-endpoint", port.GetLocalEndpoints()...)
	}
}

func orElse(values []string, word string) []string {
	if len(values) == 0 {
		return []string{word}
	}
	return values
}

func socket(address string, protocol pb.Protocol) string {
	return address + "/" + strings.TrimPrefix(protocol.String(), "PROTOCOL_")
}

// SnapshotHeading returns the lines that say whose view it is, and what to know before trusting it.
func SnapshotHeading(view *pb.GetSnapshotResponse) string {
	s, names := scrubbed(view.GetSummary()), map[string]bool{}
	for _, service := range view.GetServices() {
		names[service.GetName()] = true
	}
	text := "Node " + s.GetNode()
	if s.GetZone() != "" {
		text += " in zone " + s.GetZone()
	}
	text += fmt.Sprintf(": %s, digest %s\n", verdict.Count(len(names), "Service"), s.GetDigest())
	if !s.GetNodeExists() {
		text += "Warning: there is no such Node. This is what an agent with that name gets.\n"
	}
	if s.GetStale() {
		text += "Warning: this view may be old. Its source is cut off from the cluster.\n"
	}
	return text
}
