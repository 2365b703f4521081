//go:build integration && long && !fullkernel

package node

// An emulated processor is too slow for these.
func init() { size.unrelatedFlows, size.replacements = 200_000, 20 }
