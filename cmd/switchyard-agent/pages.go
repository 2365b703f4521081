package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"go.uber.org/zap"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/switchyard-proxy/switchyard/internal/program"
)

// pages returns those of kube-proxy's pages that are about the process, and not about forwarding.
func pages(config *kubeproxy.KubeProxyConfiguration, level zap.AtomicLevel) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/configz", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(map[string]*kubeproxy.KubeProxyConfiguration{kubeproxy.GroupName: config})
	})
	if !config.EnableProfiling {
		return mux
	}
	mux.Handle("/debug/pprof/", program.Profiles())
	mux.HandleFunc("PUT /debug/flags/v", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(io.LimitReader(r.Body, 32))
		verbosity, err := strconv.ParseUint(strings.TrimSpace(string(body)), 10, 32)
		if err != nil {
			http.Error(w, "the body must be a number", http.StatusBadRequest)
			return
		}
		level.SetLevel(program.Level(uint32(verbosity)))
		fmt.Fprintln(w, "verbosity is now", verbosity)
	})
	return mux
}
