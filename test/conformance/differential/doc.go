// Package differential holds Switchyard against the real kube-proxy, on random Services.
//
// TestSameConnectionsAsKubeProxy runs each proxy on a node of its own, and compares what
// connections do. It holds no expectations of its own. With -proxy=kube-proxy both nodes
// run kube-proxy, which checks the comparison itself.
//
// The tests named Shadow run a shadow agent beside kube-proxy, and judge its diffs.
//
// All take -mode, -seed, -rounds and -services.
package differential
