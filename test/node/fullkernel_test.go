//go:build integration && fullkernel

package node

import "github.com/switchyard-proxy/switchyard/test/lab/proxy"

func init() { modes = append(modes, proxy.IPVS) }
