# A pod that sends from its first moment, on each new node. Words in capitals are filled in.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: eager, namespace: drill}
spec:
  selector: {matchLabels: {app: eager}}
  template:
    metadata: {labels: {app: eager}}
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: NotIn, values: [OLD-NODES]}]}]
      terminationGracePeriodSeconds: 1
      containers:
        - name: client
          image: REGISTRY/switchyard-workload:dev
          command: [sh, -c, "sleep 3 | workload send ADDRESSES; sleep infinity"]
          resources: {requests: {cpu: 100m}}
