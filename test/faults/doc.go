// Package faults tests that forwarding survives what can go wrong around a
// central stream: replicas that die, freeze or lag, links that swallow packets,
// a restored etcd, reboots, bad disks, flushed rules and mixed releases. The
// programs are black boxes, and packets are the judge.
//
//	go test ./test/faults -tags integration -mode=nftables
//	go test ./test/faults -tags integration,long  # full sizes
//	go test ./test/faults -tags integration -run Chaos -duration=10m -seed=7 -timeout=20m  # soak
//	go test ./test/faults -tags integration,fullkernel -exec "$PWD/scripts/with-ipvs-kernel" \
//		-mode=ipvs -run 'Drift|AgentRestart|Reboot'
//
// Tests that are not about the API server read manifests, unless -source says otherwise.
package faults
