// Package e2e runs an operator's procedures in a real cluster, with the commands
// that the docs give, and fails on one lost request. Each drill first removes
// Switchyard and kube-proxy from the cluster, so any of them can run alone.
// `make e2e` runs them; docs/cluster.md says how.
package e2e
