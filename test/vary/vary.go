// Package vary walks every field of a value by reflection, so that a test of
// code that lists fields by hand also covers the fields that are added later.
// It panics on a type that it cannot vary, rather than pass over it.
package vary

import (
	"fmt"
	"iter"
	"net/netip"
	"reflect"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Each yields, for every field at any depth, its path and a fresh example in which
// only that field differs. A list varies in its length and in its first element, so
// no list of the example may be empty.
func Each[T any](example func() T) iter.Seq2[string, T] {
	return func(yield func(string, T) bool) {
		for i := 0; ; i++ {
			value := example()
			all := fields("", reflect.ValueOf(&value).Elem())
			if i == len(all) {
				return
			}
			all[i].change()
			if !yield(all[i].path, value) {
				return
			}
		}
	}
}

// Unset returns the paths of the fields that are zero or empty. Of a list it looks at the first element.
func Unset[T any](value T) (paths []string) {
	for _, f := range fields("", reflect.ValueOf(&value).Elem()) {
		if f.value.IsZero() || (f.value.Kind() == reflect.Slice && f.value.Len() == 0) {
			paths = append(paths, f.path)
		}
	}
	return paths
}

type field struct {
	path  string
	value reflect.Value
}

func fields(path string, v reflect.Value) (all []field) {
	switch {
	case v.Kind() == reflect.Pointer && !v.IsNil():
		return fields(path, v.Elem())
	case v.Kind() == reflect.Slice && v.Len() > 0:
		return append(fields(path+"[0]", v.Index(0)), field{path, v})
	case v.Kind() != reflect.Struct || v.Type().PkgPath() == "net/netip" || v.Type() == reflect.TypeFor[state.Endpoints]():
		return []field{{path, v}}
	}
	for i := range v.NumField() {
		all = append(all, fields(path+"."+v.Type().Field(i).Name, v.Field(i))...)
	}
	return all
}

// change keeps the value valid where a decoder would refuse or round another one.
func (f field) change() {
	v := f.value
	switch p := v.Addr().Interface().(type) {
	case *netip.Addr:
		*p = p.Next()
	case *netip.AddrPort:
		*p = netip.AddrPortFrom(p.Addr().Next(), p.Port())
	case *netip.Prefix:
		*p = netip.PrefixFrom(p.Addr(), p.Bits()+1)
	case *state.Endpoints:
		*p = p.First(p.Len() - 1)
	case *time.Duration:
		*p += time.Second
	case *state.Protocol:
		*p = map[bool]state.Protocol{false: state.SCTP, true: state.TCP}[*p == state.SCTP]
	default:
		switch {
		case v.Kind() == reflect.Bool:
			v.SetBool(!v.Bool())
		case v.Kind() == reflect.String:
			v.SetString(v.String() + "x")
		case v.CanInt():
			v.SetInt(v.Int() + 1)
		case v.CanUint():
			v.SetUint(v.Uint() + 1)
		case v.Kind() == reflect.Slice && v.Len() > 0:
			v.Set(v.Slice(1, v.Len()))
		default:
			panic(fmt.Sprintf("cannot vary %s, a %s: give it a value in the test's example, or teach package vary its type", f.path, v.Type()))
		}
	}
}
