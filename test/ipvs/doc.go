// Package ipvs holds the black-box tests of what only IPVS mode does: draining,
// schedulers, binding addresses, sharing the kernel's table, and host settings.
// They need a kernel with IPVS, so they carry the build tag fullkernel:
//
//	go test -tags integration,fullkernel -exec "$PWD/scripts/with-ipvs-kernel" ./test/ipvs
//
// Under emulation, set SWITCHYARD_BIN to a folder of built programs.
package ipvs
