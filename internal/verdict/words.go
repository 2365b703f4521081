package verdict

import (
	"fmt"
	"strings"
	"time"
)

// maxDetail keeps a node's row from swamping a table.
const maxDetail = 120

// Word returns an enum's value as people write it: NODE_STATE_IN_SYNC is "in sync".
func Word(state fmt.Stringer) string {
	_, name, found := strings.Cut(state.String(), "_STATE_")
	if !found { // from a newer replica
		return "state " + state.String()
	}
	return strings.ToLower(strings.ReplaceAll(name, "_", " "))
}

// Brief writes a duration with about two figures.
func Brief(d time.Duration) string {
	switch {
	case d < 10*time.Millisecond:
		return fmt.Sprintf("%.1fms", max(d, 0).Seconds()*1000)
	case d < time.Second:
		return fmt.Sprintf("%dms", d.Milliseconds())
	case d < 10*time.Second:
		return fmt.Sprintf("%.1fs", d.Seconds())
	case d < 2*time.Minute:
		return fmt.Sprintf("%.0fs", d.Seconds())
	case d < 2*time.Hour:
		return fmt.Sprintf("%.0fm", d.Minutes())
	case d < 48*time.Hour:
		return fmt.Sprintf("%.0fh", d.Hours())
	}
	return fmt.Sprintf("%.0fd", d.Hours()/24)
}

// Count writes "1 node" or "2 nodes".
func Count[N int | uint32](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// Clip shortens a text that is too long for a table.
func Clip(text string) string {
	if runes := []rune(text); len(runes) > maxDetail {
		return string(runes[:maxDetail-3]) + "..."
	}
	return text
}
