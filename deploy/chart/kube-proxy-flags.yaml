# The flags of kube-proxy that the chart can read, with the fields of a
# KubeProxyConfiguration that each one sets. A flag with no fields has no effect on the
# agent's configuration. Only the flags marked overridesFile count beside --config.
bind-address: {type: string, fields: [bindAddress]}
bind-address-hard-fail: {type: bool, fields: [bindAddressHardFail]}
cluster-cidr: {type: string, fields: [clusterCIDR]}
conntrack-max-per-core: {type: int, fields: [conntrack.maxPerCore]}
conntrack-min: {type: int, fields: [conntrack.min]}
conntrack-tcp-be-liberal: {type: bool, fields: [conntrack.tcpBeLiberal]}
conntrack-tcp-timeout-close-wait: {type: string, fields: [conntrack.tcpCloseWaitTimeout]}
conntrack-tcp-timeout-established: {type: string, fields: [conntrack.tcpEstablishedTimeout]}
conntrack-udp-timeout: {type: string, fields: [conntrack.udpTimeout]}
conntrack-udp-timeout-stream: {type: string, fields: [conntrack.udpStreamTimeout]}
detect-local-mode: {type: string, fields: [detectLocalMode]}
feature-gates: {type: gates, fields: [featureGates]}
healthz-bind-address: {type: listener, fields: [healthzBindAddress]}
iptables-localhost-nodeports: {type: bool, fields: [iptables.localhostNodePorts]}
iptables-masquerade-bit: {type: int, fields: [iptables.masqueradeBit]}
iptables-min-sync-period: {type: string, fields: [iptables.minSyncPeriod, nftables.minSyncPeriod]}
iptables-sync-period: {type: string, fields: [iptables.syncPeriod, nftables.syncPeriod]}
ipvs-exclude-cidrs: {type: list, fields: [ipvs.excludeCIDRs]}
ipvs-min-sync-period: {type: string, fields: [ipvs.minSyncPeriod]}
ipvs-scheduler: {type: string, fields: [ipvs.scheduler]}
ipvs-strict-arp: {type: bool, fields: [ipvs.strictARP]}
ipvs-sync-period: {type: string, fields: [ipvs.syncPeriod]}
ipvs-tcp-timeout: {type: string, fields: [ipvs.tcpTimeout]}
ipvs-tcpfin-timeout: {type: string, fields: [ipvs.tcpFinTimeout]}
ipvs-udp-timeout: {type: string, fields: [ipvs.udpTimeout]}
logging-format: {type: string, fields: [logging.format], overridesFile: true}
masquerade-all: {type: bool, fields: [iptables.masqueradeAll, nftables.masqueradeAll]}
metrics-bind-address: {type: listener, fields: [metricsBindAddress]}
nodeport-addresses: {type: list, fields: [nodePortAddresses]}
oom-score-adj: {type: int, fields: [oomScoreAdj]}
pod-bridge-interface: {type: string, fields: [detectLocal.bridgeInterface]}
pod-interface-name-prefix: {type: string, fields: [detectLocal.interfaceNamePrefix]}
profiling: {type: bool, fields: [enableProfiling]}
proxy-mode: {type: string, fields: [mode]}
v: {type: int, fields: [logging.verbosity], overridesFile: true}

# These lead to the file and to the API server.
config: {type: string}
kubeconfig: {type: string}
master: {type: string}

# An agent always takes the name of its pod's Node.
hostname-override: {type: string}

boot-id-file: {type: string}
config-sync-period: {type: string}
kube-api-burst: {type: int}
kube-api-content-type: {type: string}
kube-api-qps: {type: string}
log-flush-frequency: {type: string}
log-json-info-buffer-size: {type: string}
log-json-split-stream: {type: bool}
log-text-info-buffer-size: {type: string}
log-text-split-stream: {type: bool}
machine-id-file: {type: string}
proxy-port-range: {type: string}
show-hidden-metrics-for-version: {type: string}
vmodule: {type: string}
