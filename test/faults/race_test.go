//go:build integration && race

package faults

// The race detector keeps several bytes of its own for each that a program uses.
func init() { memoryAllowance = 10 }
