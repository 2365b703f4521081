# The API server's real URL, such as https://10.0.0.1:6443. Its ClusterIP will not
# do, since that depends on Switchyard. Empty takes the one that kube-proxy uses.
apiServer: ""

image:
  # Goes before the names switchyard-agent and switchyard-controlplane, with a slash.
  # Leave it empty only if the images are loaded onto every node.
  registry: ""
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

controlPlane:
  # Each needs a node of its own. With more replicas than nodes, updates stall.
  replicas: 2
  # Replaces image.tag, to upgrade the replicas ahead of the agents.
  tag: ""
  # Both are on the host's network.
  grpcPort: 10280
  httpPort: 10281
  # A Secret with tls.crt, tls.key and ca.crt, for the DNS name
  # switchyard-controlplane. Empty has the replicas keep a CA of their own.
  tlsSecret: ""
  # The key of a taint that new nodes register with. A replica removes it once the node has
  # its rules. Setting it gives the replicas the right to patch Nodes.
  startupTaint: ""
  # What to do when Kubernetes seems wrong about endpoints: report, hold or "off".
  endpointGuard: report
  nodeSelector: {}
  # A new node may not become ready until Services work on it. A replica leaves a node
  # that is not ready or unreachable after 60 s, unless an entry here has that
  # taint's key and the effect NoExecute.
  tolerations:
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
    - {key: node.kubernetes.io/network-unavailable, operator: Exists}
    - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}
  resources:
    requests: {cpu: 200m, memory: 256Mi}
  extraArgs: []

agent:
  # For a migration from kube-proxy. Agents then run only on the nodes with the label
  # switchyard/agent=on, and the other nodes get shadows, which change nothing.
  shadow: false
  # Start from the configuration that kube-proxy uses, if it is installed.
  inheritConfig: true
  # Fields of a KubeProxyConfiguration to lay over that, such as mode or clusterCIDR.
  config: {}
  # The nodes that run an agent; empty means every Linux node.
  nodeSelector: {}
  # Further conditions on those nodes' labels, with the operators In, NotIn, Exists and
  # DoesNotExist. These two leave out nodes that cannot run a DaemonSet's pods.
  nodeSelectorExpressions:
    - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
    - {key: type, operator: NotIn, values: [virtual-kubelet]}
  # Lets the agent see a kube-proxy that starts after it. Turn it off once
  # kube-proxy is gone for good.
  hostPID: true
  # For the kubelet's probes and for /metrics, on the host's network.
  statusPort: 10282
  # Serve that port on the node's IP, and not on loopback. monitoring.podMonitors implies it.
  exposeMetrics: false
  stateDir: /var/lib/switchyard
  # Rules keep forwarding while an agent is replaced, but do not follow changes.
  maxUnavailable: 10%
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  extraArgs: []

drain:
  # The port at which agents hold pods' preStop hooks, such as 10283; 0 for none.
  port: 0
  # The longest that a hook waits for the nodes.
  timeout: 15s
  # Add the hook to new pods in namespaces with the label switchyard/drain=on. The
  # cluster must serve MutatingAdmissionPolicy.
  inject: false
  # The least time for which an added hook holds its pod, for an ingress that dials pods itself.
  minHold: 0s

cleanup:
  # Remove a node's rules only once a running kube-proxy has written its own. Turn
  # it off if another proxy, or none, takes over.
  waitForKubeProxy: true

inspect:
  # RBAC subjects who may use the switchyard command, such as {kind: Group, name: sre}.
  subjects: []
  # Those of them who may also use `switchyard explain --probe`.
  probeSubjects: []

monitoring:
  # These two need the Prometheus Operator.
  podMonitors: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # The agents' job label. Dashboards made for kube-proxy select this one.
  agentJob: kube-proxy
  # Further labels for those objects, by which Prometheus selects them.
  labels: {}
