package state

import (
	"fmt"
	"strings"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// The limits of a report, which bound what a replica keeps for each node.
const (
	MaxFaults    = 100
	MaxTextBytes = 512
	// MaxNews bounds the writes, and the repairs.
	MaxNews = 32
)

// MaxDraining bounds the pods of one node that wait in their preStop hooks at once.
const MaxDraining = 1000

// ReportText makes text fit into a report.
func ReportText(text string) string {
	return strings.ToValidUTF8(text[:min(len(text), MaxTextBytes)], "")
}

// CheckReport fails for a report that is past the limits.
func CheckReport(report *pb.Report) error {
	if len(report.GetFaults()) > MaxFaults || len(report.GetListenerFaults()) > MaxFaults {
		return fmt.Errorf("it lists more than %d faults", MaxFaults)
	}
	if max(len(report.GetWrites()), len(report.GetRepairs())) > MaxNews {
		return fmt.Errorf("it lists more than %d writes or repairs", MaxNews)
	}
	longest := len(report.GetError())
	for _, repair := range report.GetRepairs() {
		longest = max(longest, len(repair))
	}
	for _, fault := range report.GetFaults() {
		longest = max(longest, len(fault.GetService()), len(fault.GetCause()))
	}
	for _, fault := range report.GetListenerFaults() {
		longest = max(longest, len(fault.GetCause()))
	}
	if longest > MaxTextBytes {
		return fmt.Errorf("it has a text of %d bytes, and the limit is %d", longest, MaxTextBytes)
	}
	return nil
}
