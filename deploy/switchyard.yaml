# Rendered from the chart by deploy/render. Before applying it, replace
# API-SERVER-ADDRESS and fill in switchyard/config: see docs/install.md.
# Put your registry before the images' names too. Unless you have loaded the images
# onto every node, these names resolve to public images that are not Switchyard's.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: switchyard-controlplane
  namespace: kube-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: switchyard
      app.kubernetes.io/component: controlplane
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: switchyard-probe
  namespace: kube-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: switchyard-controlplane
  namespace: kube-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: switchyard-agent
  namespace: kube-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: switchyard-inspect
  namespace: kube-system
---
apiVersion: v1
kind: Secret
metadata:
  name: switchyard-ca
  namespace: kube-system
---
# Helm prints no notes when it uninstalls, but it names the objects that it keeps.
apiVersion: v1
kind: ConfigMap
metadata:
  name: switchyard-rules-stay-on-nodes-until-cleaned-up
  namespace: kube-system
  annotations:
    helm.sh/resource-policy: keep
data:
  README: |
    Uninstalling Switchyard leaves its rules on the nodes, where they no longer follow changes.
    To remove them, start kube-proxy on every node. The clean-up waits for its rules. Then run:
      kubectl label nodes --all switchyard/cleanup=true
      kubectl -n kube-system get pods -l app.kubernetes.io/name=switchyard,app.kubernetes.io/component=cleanup -o wide
    When every node that ran an agent has a ready pod in that list, run:
      kubectl label nodes --all switchyard/cleanup-
      kubectl -n kube-system delete daemonset/switchyard-cleanup configmap/switchyard-rules-stay-on-nodes-until-cleaned-up
    If kube-proxy is not coming back, run this first:
      kubectl -n kube-system patch daemonset/switchyard-cleanup --type=json -p '[{"op": "remove", "path": "/spec/template/spec/initContainers/0/env"}]'
---
# The replicas fill in the CA's ConfigMap and Secret. They are made here because
# the right to create an object cannot be limited to one name.
apiVersion: v1
kind: ConfigMap
metadata:
  name: switchyard-ca
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: switchyard-probe
rules:
  - {apiGroups: [switchyard-proxy.github.io], resources: [fleet, probes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: switchyard-controlplane
rules:
  - {apiGroups: [""], resources: [services, nodes], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  # Calls to the other replicas.
  - {apiGroups: [switchyard-proxy.github.io], resources: [replicas], verbs: [get]}
---
# Reading the fleet's state and every node's view.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: switchyard-inspect
rules:
  - {apiGroups: [switchyard-proxy.github.io], resources: [fleet], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: switchyard-probe
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: switchyard-probe}
subjects:
  - {kind: ServiceAccount, name: switchyard-probe, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: switchyard-controlplane
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: switchyard-controlplane}
subjects:
  - kind: ServiceAccount
    name: switchyard-controlplane
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: switchyard-inspect
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: switchyard-inspect}
subjects:
  - kind: ServiceAccount
    name: switchyard-inspect
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: switchyard-controlplane
  namespace: kube-system
rules:
  - {apiGroups: [""], resources: [configmaps, secrets], resourceNames: [switchyard-ca], verbs: [get, update]}
  # How many replicas there should be.
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: [switchyard-controlplane], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [switchyard-bootstrap-ipv4, switchyard-bootstrap-ipv6], verbs: [get, update]}
---
# Agents ask the API server only where the replicas are, and who signs them.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: switchyard-agent
  namespace: kube-system
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [switchyard-ca], verbs: [get]}
---
# What the switchyard command needs to find a replica, reach it and get a token.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: switchyard-inspect
  namespace: kube-system
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [switchyard-ca], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [services], resourceNames: [switchyard], verbs: [get]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [switchyard-inspect], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: switchyard-controlplane
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: switchyard-controlplane}
subjects:
  - kind: ServiceAccount
    name: switchyard-controlplane
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: switchyard-agent
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: switchyard-agent}
subjects:
  - kind: ServiceAccount
    name: switchyard-agent
    namespace: kube-system
---
# Nobody dials its ClusterIP: agents and replicas read its slices, and the slices
# of a headless Service are not watched.
apiVersion: v1
kind: Service
metadata:
  name: switchyard
  namespace: kube-system
  labels:
    app.kubernetes.io/name: switchyard
    app.kubernetes.io/component: controlplane
spec:
  # A pod on a node that is not ready counts as not ready itself.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: switchyard
    app.kubernetes.io/component: controlplane
  ports:
    - {name: grpc, port: 10280}
    - {name: http, port: 10281}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: switchyard-agent
  namespace: kube-system
  labels:
    app.kubernetes.io/name: switchyard
    app.kubernetes.io/component: agent
spec:
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  selector:
    matchLabels:
      app.kubernetes.io/name: switchyard
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: switchyard
        app.kubernetes.io/component: agent
      annotations:
        # The configuration is part of the pod, so that a change of it rolls out
        # gradually and sets the host up again. A ConfigMap would do neither.
        switchyard/config: |
          apiVersion: kubeproxy.config.k8s.io/v1alpha1
          kind: KubeProxyConfiguration
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      hostPID: true
      serviceAccountName: switchyard-agent
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: switchyard/cleanup, operator: NotIn, values: ["true"]}
                  - {"key":"eks.amazonaws.com/compute-type","operator":"NotIn","values":["fargate"]}
                  - {"key":"type","operator":"NotIn","values":["virtual-kubelet"]}
      tolerations:
        - operator: Exists
      initContainers:
        # Only a privileged container can set sysctls and load modules.
        - name: prepare-host
          image: "switchyard-agent:v0.2.0"
          imagePullPolicy: IfNotPresent
          command: [switchyard-agent]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: SWITCHYARD_HOST_ROOT, value: /host}
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          args:
            - --config=/etc/switchyard/config.conf
            - --hostname-override=$(NODE_NAME)
            - --init-only
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            - {name: config, mountPath: /etc/switchyard, readOnly: true}
            - {name: state, mountPath: /var/lib/switchyard}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      containers:
        - name: agent
          image: "switchyard-agent:v0.2.0"
          imagePullPolicy: IfNotPresent
          command: [switchyard-agent]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: SWITCHYARD_HOST_ROOT, value: /host}
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          args:
            - --config=/etc/switchyard/config.conf
            - --hostname-override=$(NODE_NAME)
            - "--master=https://API-SERVER-ADDRESS"
            - --control-plane-service=kube-system/switchyard
            - --status-bind-address=127.0.0.1:10282
          ports:
            - {name: status, containerPort: 10282, hostPort: 10282}
          # Ports 10256 and 10249 would not do: kube-proxy holds them until it stops.
          readinessProbe:
            httpGet: {path: /readyz, port: 10282, host: 127.0.0.1}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 10282, host: 127.0.0.1}
            timeoutSeconds: 10
            failureThreshold: 12
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # iptables reaches legacy tables and ipsets through a raw socket.
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            seccompProfile: {type: RuntimeDefault}
            # With SELinux, the usual type may not write to the host's files.
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: credentials, mountPath: /var/run/secrets/switchyard, readOnly: true}
            # `switchyard check` reads these.
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            - {name: programs, mountPath: /host/usr, readOnly: true}
            - {name: config, mountPath: /etc/switchyard, readOnly: true}
            - {name: state, mountPath: /var/lib/switchyard}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - name: credentials
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: switchyard, expirationSeconds: 3600}
              - configMap: {name: switchyard-ca, optional: true}
        - name: modules
          hostPath: {path: /lib/modules}
        - name: programs
          hostPath: {path: /usr}
        - name: config
          downwardAPI:
            items:
              - path: config.conf
                fieldRef: {fieldPath: "metadata.annotations['switchyard/config']"}
        - name: state
          hostPath: {path: "/var/lib/switchyard", type: DirectoryOrCreate}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
---
# For rolling back. It runs only on nodes with its label, needs neither the control
# plane nor the API server, and turns ready once Switchyard's rules are gone.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: switchyard-cleanup
  namespace: kube-system
  labels:
    app.kubernetes.io/name: switchyard
    app.kubernetes.io/component: cleanup
  annotations:
    # Rules outlive `helm uninstall`, so the means to remove them must too.
    helm.sh/resource-policy: keep
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: switchyard
      app.kubernetes.io/component: cleanup
  template:
    metadata:
      labels:
        app.kubernetes.io/name: switchyard
        app.kubernetes.io/component: cleanup
      annotations:
        switchyard/config: |
          apiVersion: kubeproxy.config.k8s.io/v1alpha1
          kind: KubeProxyConfiguration
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 1
      nodeSelector:
        kubernetes.io/os: linux
        switchyard/cleanup: "true"
      tolerations:
        - operator: Exists
      initContainers:
        - name: cleanup
          image: "switchyard-agent:v0.2.0"
          imagePullPolicy: IfNotPresent
          command: [switchyard-agent]
          args: [--cleanup, --config=/etc/switchyard/config.conf]
          env:
            - {name: SWITCHYARD_AWAIT_KUBE_PROXY, value: "true"}
          # It may have to turn route_localnet off.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: config, mountPath: /etc/switchyard, readOnly: true}
            - {name: state, mountPath: /var/lib/switchyard}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      containers:
        - name: done
          image: "switchyard-agent:v0.2.0"
          imagePullPolicy: IfNotPresent
          command: [sleep, infinity]
          # Nothing listens here. Claiming the agent's port keeps this pod off the node
          # until the agent has stopped, which would otherwise put its rules back.
          ports:
            - {containerPort: 10282, hostPort: 10282}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: config
          downwardAPI:
            items:
              - path: config.conf
                fieldRef: {fieldPath: "metadata.annotations['switchyard/config']"}
        - name: state
          hostPath: {path: "/var/lib/switchyard", type: DirectoryOrCreate}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: switchyard-controlplane
  namespace: kube-system
  labels:
    app.kubernetes.io/name: switchyard
    app.kubernetes.io/component: controlplane
spec:
  replicas: 2
  minReadySeconds: 10
  strategy:
    # A replica holds its node's ports, so a small cluster has no room for a spare.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: switchyard
      app.kubernetes.io/component: controlplane
  template:
    metadata:
      labels:
        app.kubernetes.io/name: switchyard
        app.kubernetes.io/component: controlplane
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      serviceAccountName: switchyard-controlplane
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        # The first toleration that matches a taint decides. An evicted replica keeps its
        # host ports until its kubelet confirms, so the next one goes to another node.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
        - effect: NoSchedule
          key: node.kubernetes.io/not-ready
          operator: Exists
        - key: node.kubernetes.io/network-unavailable
          operator: Exists
        - key: node.cloudprovider.kubernetes.io/uninitialized
          operator: Exists
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
        - key: CriticalAddonsOnly
          operator: Exists
      # The host ports already keep replicas on different nodes.
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: switchyard
              app.kubernetes.io/component: controlplane
      containers:
        - name: controlplane
          image: "switchyard-controlplane:v0.2.0"
          imagePullPolicy: IfNotPresent
          command: [switchyard-controlplane]
          args:
            - "--master=https://API-SERVER-ADDRESS"
            - --name=$(NODE_NAME)
            - --listen=:10280
            - --http-listen=:10281
            - --service=kube-system/switchyard
            - --agent-service-account=kube-system/switchyard-agent
            - "--agent-node-selector=kubernetes.io/os=linux,switchyard/cleanup!=true,eks.amazonaws.com/compute-type notin (fargate),type notin (virtual-kubelet)"
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: CPU_REQUEST
              valueFrom: {resourceFieldRef: {resource: requests.cpu}}
          ports:
            - {name: grpc, containerPort: 10280, hostPort: 10280}
            - {name: http, containerPort: 10281, hostPort: 10281}
          # The pod has no IP until its Node has an address.
          readinessProbe:
            httpGet: {path: /readyz, port: 10281, host: 127.0.0.1}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: 10281, host: 127.0.0.1}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests:
              cpu: 200m
              memory: 256Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: credentials, mountPath: /var/run/secrets/switchyard, readOnly: true}
      volumes:
        - name: credentials
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: switchyard, expirationSeconds: 3600}
---
# A replica with no pod IP is in none of the usual slices, and enters itself here.
# The endpoints and ports are left out, so that an upgrade does not overwrite them.
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: switchyard-bootstrap-ipv4
  namespace: kube-system
  labels:
    kubernetes.io/service-name: switchyard
    endpointslice.kubernetes.io/managed-by: switchyard
addressType: IPv4
---
# A replica with no pod IP is in none of the usual slices, and enters itself here.
# The endpoints and ports are left out, so that an upgrade does not overwrite them.
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: switchyard-bootstrap-ipv6
  namespace: kube-system
  labels:
    kubernetes.io/service-name: switchyard
    endpointslice.kubernetes.io/managed-by: switchyard
addressType: IPv6
