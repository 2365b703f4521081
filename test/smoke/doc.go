// Package smoke tests the main path from end to end, as an operator meets it:
// from an API server or manifests, through the control plane and the agent, to
// iptables and a real connection.
package smoke
