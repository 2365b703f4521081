//go:build integration && !long

package faults

const (
	manyAgents   = 400
	manyServices = 1000
)

// hugeServices has the number of ports and of endpoints of each.
var hugeServices = [][2]int{{60, 1000}}
