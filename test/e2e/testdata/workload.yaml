# The servers and clients of the drills. Words in capitals are filled in.
# The servers ask for CPU, because on a busy machine a pod that asks for none
# can wait so long that its socket overflows, and that would count as a loss.
apiVersion: v1
kind: Namespace
metadata: {name: drill, labels: {pod-security.kubernetes.io/enforce: privileged}}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: drill}
spec: {type: NodePort, selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: drill}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxSurge: 2, maxUnavailable: 0}}
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [FIRST-NODE, SECOND-NODE]}]}]
      containers:
        - name: web
          image: REGISTRY/switchyard-workload:dev
          command: [workload, serve]
          resources: {requests: {cpu: 100m}}
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 30}
          # With any proxy, a pod must outlast the news of its end.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
---
apiVersion: v1
kind: Service
metadata: {name: dns, namespace: drill}
spec: {type: NodePort, selector: {app: dns}, ports: [{port: 53, protocol: UDP}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: dns, namespace: drill}
spec:
  selector: {matchLabels: {app: dns}}
  template:
    metadata: {labels: {app: dns}}
    spec:
      nodeName: FIRST-NODE
      containers:
        - name: dnsmasq
          image: REGISTRY/switchyard-workload:dev
          command: [dnsmasq, --no-daemon, --no-resolv, "--host-record=drill.example,192.0.2.53"]
          resources: {requests: {cpu: 300m}}
          readinessProbe: {tcpSocket: {port: 53}, periodSeconds: 2, failureThreshold: 30}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: client, namespace: drill}
spec:
  selector: {matchLabels: {app: client}}
  template:
    metadata: {labels: {app: client}}
    spec:
      tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      terminationGracePeriodSeconds: 1
      containers:
        - name: client
          image: REGISTRY/switchyard-workload:dev
          command: [sleep, infinity]
          resources: {requests: {cpu: 100m}}
---
# Looks at each node's rules with the programs in the agent's image.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: host, namespace: drill}
spec:
  selector: {matchLabels: {app: host}}
  template:
    metadata: {labels: {app: host}}
    spec:
      hostNetwork: true
      tolerations: [{operator: Exists}]
      terminationGracePeriodSeconds: 1
      containers:
        - name: host
          image: REGISTRY/switchyard-agent:dev
          command: [sleep, infinity]
          securityContext: {privileged: true}
          volumeMounts: [{name: state, mountPath: /var/lib/switchyard}]
      volumes: [{name: state, hostPath: {path: /var/lib/switchyard, type: DirectoryOrCreate}}]
