// Package takeover finds out whether kube-proxy runs on this node, and removes
// what it leaves when it has stopped. It spares whatever the kubelet or anyone
// else has a part in.
//
// kube-proxy shows itself on its health and metrics ports, and to a pod with
// hostPID as a process. One that starts after the agent finds both ports taken
// and tries them again every five seconds, so at first only its rules show. A
// Monitor therefore looks for those rules too. While they are on the node, it
// reserves the metrics port for kube-proxy: the agent closes its own listener,
// and a running kube-proxy soon answers there. Rules with no known owner count
// as a running kube-proxy's until the port has stayed free for two retries. A
// kube-proxy that has answered and then closes its ports has stopped, and its
// rules go at once. The port stays reserved until they are gone, so that a new
// kube-proxy is seen before it writes, and the removal is called off.
//
// Load balancers use the health port. It is reserved only if the metrics server
// is off or another program has its port, and only for those two retries.
//
// kube-proxy can start between two observations. So whoever is about to delete its
// rules, or to write to IPVS, checks for it once more, but publishes nothing.
//
// state.go decides, and does no I/O. probe.go and rules.go observe, monitor.go
// has the one goroutine that joins them, and remove.go deletes. synced.go is for
// the way back, from Switchyard to kube-proxy, and look.go for those who only ask.
package takeover
