SHELL := bash
.SHELLFLAGS := -euo pipefail -c
export CGO_ENABLED := 0

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
LDFLAGS := -s -w -X github.com/switchyard-proxy/switchyard/internal/program.version=$(VERSION)
PROTOCOL := controlplane/internal/server/protocol.binpb

# $(call with,GROUPS) puts those tools on the PATH of the rest of the line, or
# stops the target if it cannot get them.
with = PATH=$$(scripts/tools $(1)) || exit;

PROXY ?= switchyard
MODE ?= iptables-nft
# An image for another architecture needs emulation (binfmt_misc) to build.
IMAGE_ARCHS ?= $(shell go env GOHOSTARCH)
# The race detector needs every package compiled again, and most of them are
# Kubernetes' own. Not optimising those shortens that.
RACE_FLAGS := -gcflags='k8s.io/...=-N -l -dwarf=false'
TEST_TOOLS := netfilter cni cluster inspect deploy browser emulator

.PHONY: build help demo test test-full race race-unit race-packages images cluster cluster-down e2e e2e-short conformance soak bench bench-full bin/bench lint generate manifest dist clean

build: ## Write the three programs to bin/
	@command -v go >/dev/null || { echo "Go is missing: install 1.26 or newer" >&2; exit 1; }
	go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/...

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-13s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: build ## Run a small cluster in namespaces; DEMO_FLAGS=--once exits by itself
	@bin/switchyard demo $(DEMO_FLAGS)

test: build ## Unit tests, and real packets in every mode; SUITES='smoke|node-.*' picks steps
	@$(call with,$(TEST_TOOLS)) scripts/test

test-full: build ## The same with the long runs: everything under emulation, takeovers, chaos
	@$(call with,$(TEST_TOOLS) versions) scripts/test --full

race: ## The unit tests, the main path and the fault suite, with the race detector in every program
	$(call with,compiler) CGO_ENABLED=1 go build -race $(RACE_FLAGS) -ldflags '$(LDFLAGS)' -o bin/race/ ./cmd/...
	@$(call with,netfilter cluster inspect) scripts/test --race $(RACE_FLAGS)

race-unit: ## The part of that which CI runs: the unit tests
	@$(call with,compiler) scripts/test --race-unit $(RACE_FLAGS)

# This only fills the build cache, so that CI can compile while other tests wait.
race-packages:
	@$(call with,compiler) CGO_ENABLED=1 go build -race $(RACE_FLAGS) ./...

images: build ## Build both images with Docker, Podman or buildah
	@$(call with,images) scripts/images --tag='$(VERSION)' $(IMAGES_FLAGS)

cluster: build ## Start a real cluster on this machine, with Switchyard and no kube-proxy
	@$(call with,nodes) scripts/cluster up $(CLUSTER_FLAGS)

cluster-down: ## Remove that cluster
	@scripts/cluster down

e2e: build ## Install, migrate, upgrade and roll back in a real cluster, under traffic
	@$(call with,nodes) scripts/e2e $(E2E_FLAGS)

e2e-short: build ## The part of that which CI runs: install, traffic and one upgrade
	@$(call with,nodes) scripts/e2e -short

conformance: build ## The packet-level suite, on PROXY=switchyard or kube-proxy in one MODE
	$(call with,netfilter cni cluster) SWITCHYARD_BIN=$(CURDIR)/bin go test -tags=integration -count=1 -timeout=30m ./test/conformance -proxy=$(PROXY) -mode=$(MODE)

soak: build ## Ten minutes of chaos in one MODE
	$(call with,netfilter cluster) SWITCHYARD_BIN=$(CURDIR)/bin go test -tags=integration -count=1 -timeout=30m -v -run=Chaos ./test/faults -mode=$(MODE) -duration=10m

bench: build bin/bench ## Measure beside kube-proxy for a few minutes; BENCH_FLAGS=--help lists the choices
	$(call with,netfilter cluster) SWITCHYARD_BIN=$(CURDIR)/bin bin/bench $(BENCH_FLAGS)

bench-full: build bin/bench ## Measure every target, IPVS under emulation first
	$(call with,netfilter cluster emulator) SWITCHYARD_BIN=$(CURDIR)/bin IPVS_KERNEL_OUT=$(CURDIR)/bench/out/ipvs IPVS_KERNEL_TIMEOUT=7200 IPVS_KERNEL_MEMORY=4096 IPVS_KERNEL_CPUS=2 \
		scripts/with-ipvs-kernel bin/bench $(BENCH_FLAGS) --plan=emulated --out=bench/out/ipvs >/dev/null
	$(call with,netfilter cluster) SWITCHYARD_BIN=$(CURDIR)/bin bin/bench --plan=full --include=bench/out/ipvs/results.json $(BENCH_FLAGS)

bin/bench:
	go build -ldflags '$(LDFLAGS)' -o $@ ./bench

# go vet is the type check, and leaves its slower analyses to golangci-lint, which has them all.
# SC2329 takes a function that only a trap calls for dead code.
lint: ## Every check that runs none of the programs
	go vet -buildtag -tags=integration,fullkernel,long,e2e ./...
	$(call with,lint) golangci-lint run --timeout=15m
	$(call with,lint) actionlint .github/workflows/*.yaml
	$(call with,lint) grep -rlE '^#!/(usr/)?bin/(env )?(ba)?sh' .ci deploy scripts | xargs shellcheck --external-sources --source-path=SCRIPTDIR --exclude=SC2329
	$(call with,generate) buf lint && buf format --diff --exit-code && buf breaking --against proto/released.binpb
	go mod tidy -diff

generate: ## Rewrite the code that comes from proto/
	$(call with,generate) buf generate && buf build --exclude-imports --as-file-descriptor-set -o $(PROTOCOL)

manifest: ## Rewrite the plain manifest from the chart
	$(call with,deploy) deploy/render

dist: build ## Write a release to dist/: programs, chart, manifest, images for IMAGE_ARCHS, and checksums
	@$(call with,release $(if $(IMAGE_ARCHS),images)) scripts/dist '$(VERSION)' '$(LDFLAGS)' $(IMAGE_ARCHS)

clean: ## Remove what was built and fetched, and the cluster
	@scripts/cluster clean
	rm -rf bin dist .tools
