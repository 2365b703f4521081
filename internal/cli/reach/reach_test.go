package reach

import (
	"strings"
	"testing"
)

// FuzzReplicaAddress checks that an address in --control-plane is either refused
// by name or understood the same way when it is printed and read again. It dials nothing.
func FuzzReplicaAddress(f *testing.F) {
	for _, seed := range []string{"replica:10280", "[fd00::1]:080", "192.0.2.1", "a:65536", ":1"} {
		f.Add(seed)
	}
	parse := func(address string) ([]route, error) {
		return (&Client{options: Options{Addresses: []string{address}}}).namedRoutes()
	}
	f.Fuzz(func(t *testing.T, address string) {
		routes, err := parse(address)
		if err != nil {
			if !strings.Contains(err.Error(), "--control-plane") {
				t.Fatal(err)
			}
			return
		}
		if again, err := parse(routes[0].name); err != nil || again[0].name != routes[0].name || again[0].grpcPort != routes[0].grpcPort {
			t.Fatalf("%q is read again as %+v, %v", routes[0].name, again, err)
		}
	})
}
