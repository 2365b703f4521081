// Package conformance holds the suite that says what a Service does to packets.
// It runs unchanged on Switchyard and on the real kube-proxy, which checks the
// expectations themselves:
//
//	go test ./test/conformance -tags integration -proxy=kube-proxy -mode=nftables
//
// The flags are -proxy (switchyard, kube-proxy), -mode (iptables-nft,
// iptables-legacy, nftables, ipvs) and -source (apiserver, manifests). With
// -short only a core runs, which suits an emulated kernel. The build tag
// fullkernel adds SCTP.
//
// The suite sees a proxy only through packets, HTTP and Events, and never reads
// its rules. Where Switchyard differs on purpose, onPurpose gives both results.
package conformance
