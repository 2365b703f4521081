// Command workload is what the test cluster's pods run.
//
//	workload serve               answers HTTP on port 8080 with the pod's name
//	workload send HTTP DNS       sends to those addresses until its input ends, and prints a load.Result
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/netip"
	"os"

	"github.com/switchyard-proxy/switchyard/test/e2e/load"
)

func main() {
	err := errors.New("usage: workload serve | send HTTP DNS")
	switch args := os.Args[1:]; {
	case len(args) == 1 && args[0] == "serve":
		err = serve()
	case len(args) == 3 && args[0] == "send":
		err = send(load.Target{HTTP: netip.MustParseAddrPort(args[1]), DNS: netip.MustParseAddrPort(args[2])})
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serve() error {
	name, err := os.Hostname()
	if err != nil {
		return err
	}
	return http.ListenAndServe(":8080", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, name) }))
}

// send first prints an empty line, by which the caller knows that traffic has begun.
func send(target load.Target) error {
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	fmt.Println()
	return json.NewEncoder(os.Stdout).Encode(load.Run(ctx, target))
}
