// Package takeover tests the way from the real kube-proxy to Switchyard and
// back, under load. The tests with IPVS need the build tag fullkernel.
package takeover
