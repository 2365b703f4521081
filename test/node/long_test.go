//go:build integration && long

package node

func init() { size.changes, size.edits = 1000, 5000 }
