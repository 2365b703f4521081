# The test cluster's images other than Switchyard's. Each holds the one program PROGRAM.

FROM scratch AS pause
COPY busybox /
ENTRYPOINT ["/busybox", "sleep", "inf"]

FROM scratch AS tools
ADD debian.tar /
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
RUN apt-get update && apt-get install -y --no-install-recommends iptables nftables conntrack ipset dnsmasq-base curl \
    && rm -rf /var/lib/apt/lists/*

FROM tools AS debian
ARG PROGRAM
COPY $PROGRAM /usr/local/bin/

# These programs need the dynamic loader, and no library.
FROM scratch AS static
ARG PROGRAM
COPY --from=tools /usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 /lib64/
COPY $PROGRAM /usr/local/bin/
ENV PATH=/usr/local/bin
