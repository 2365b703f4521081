// Package state is what both planes know about a node's view: its records,
// its three layers, their digests, how an update changes them, and how the
// layers combine into Services.
//
// It is pure. It knows nothing of Kubernetes objects, connections or kernels.
package state

// Capability is the protocol level of this build. It rises whenever the
// protocol gains something that the other side must know about.
const Capability = 2

// DrainCapability is the level from which a replica answers for pods that are draining.
const DrainCapability = 2
