// Command etcd is a current etcd for the tests. Debian and conda-forge have only
// 3.4, with which the API server's cache behaves differently. It is a module of
// its own, so that the product does not depend on etcd.
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() { etcdmain.Main(os.Args) }
