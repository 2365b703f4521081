package backend

import "github.com/switchyard-proxy/switchyard/internal/state"

// Bisect finds the Services at fault in a write that failed, by halving. try
// writes, or tries out, only the given Services. Bisect returns nil if none is
// at fault, or if try fails even for no Service, since then the cause is elsewhere.
func Bisect(suspects []state.Name, try func([]state.Name) error) Refusal {
	writable := func() bool { return try(nil) == nil }
	if len(suspects) == 0 || !writable() {
		return nil
	}
	refusal := Refusal{}
	var search func([]state.Name)
	search = func(names []state.Name) {
		switch err := try(names); {
		case err == nil:
		case len(names) == 1:
			refusal[names[0]] = err
		default:
			search(names[:len(names)/2])
			search(names[len(names)/2:])
		}
	}
	search(suspects)
	// Writes may have begun to fail for everyone during the search.
	if len(refusal) == 0 || !writable() {
		return nil
	}
	return refusal
}
