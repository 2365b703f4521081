//go:build integration && long

package faults

const (
	manyAgents   = 5000
	manyServices = 10000
)

// hugeServices has the number of ports and of endpoints of each. The last is
// over 4 MB even as text.
var hugeServices = [][2]int{{60, 1000}, {100, 2600}}
