# Both images, as the targets agent and controlplane. `make images` builds them.

FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION=devel
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -o /out/ \
    -ldflags "-s -w -X github.com/switchyard-proxy/switchyard/internal/program.version=$VERSION" ./cmd/...

FROM scratch AS controlplane
COPY --from=build /out/switchyard-controlplane /out/switchyard /usr/local/bin/
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["switchyard-controlplane"]

# Debian's iptables has both variants, and the agent picks the host's. It speaks
# to nftables, IPVS, ipsets and conntrack itself; kmod is for loading ip_vs. The
# other programs are for an on-call engineer who looks at the node from the pod.
FROM debian:bookworm-slim AS agent
RUN apt-get update && apt-get install -y --no-install-recommends iptables kmod conntrack iproute2 ipset nftables \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /out/switchyard-agent /out/switchyard /usr/local/bin/
ENTRYPOINT ["switchyard-agent"]
