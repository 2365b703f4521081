// Package fleet tests what the switchyard command says of real replicas and
// agents, and holds it against packets. It has only tests.
//
// The tests of explain and wait take -mode and -source. IPVS needs a kernel that has it:
//
//	go test ./test/fleet -exec $PWD/scripts/with-ipvs-kernel -tags integration,fullkernel -run Explain -probes 4 -mode ipvs -source manifests
package fleet
