# A server on a node that will be switched off. Words in capitals are filled in.
apiVersion: v1
kind: Service
metadata: {name: doomed, namespace: drill}
spec: {selector: {app: doomed}, ports: [{port: 80, targetPort: 8080}]}
---
apiVersion: v1
kind: Pod
metadata: {name: doomed, namespace: drill, labels: {app: doomed}}
spec:
  nodeName: NODE
  containers:
    - {name: web, image: REGISTRY/switchyard-workload:dev, command: [workload, serve]}
