//go:build !linux

package main

import (
	"context"
	"errors"
	"io"
)

func runDemo(context.Context, io.Writer, bool) error {
	return errors.New("the demo needs Linux, because its nodes are network namespaces; the other commands work here")
}
