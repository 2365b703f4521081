# Does a cloud controller's first job, and like many of them it does so through the
# ClusterIP of the Service kubernetes. Words in capitals are filled in.
apiVersion: v1
kind: ServiceAccount
metadata: {name: cloud-controller, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: cloud-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: cloud-controller, namespace: kube-system}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: cloud-controller, namespace: kube-system}
spec:
  template:
    spec:
      hostNetwork: true
      serviceAccountName: cloud-controller
      restartPolicy: OnFailure
      tolerations: [{operator: Exists}]
      containers:
        - name: controller
          image: REGISTRY/switchyard-workload:dev
          workingDir: /var/run/secrets/kubernetes.io/serviceaccount
          command: [bash, -ec]
          args:
            - |
              patch() {
                curl --fail --silent --show-error --max-time 10 --cacert ca.crt --oauth2-bearer "$(<token)" -X PATCH \
                  -H 'Content-Type: application/merge-patch+json' -d "$2" "https://$KUBERNETES_SERVICE_HOST/api/v1/nodes/$1"
              }
              for node in ADDRESSES; do
                patch "${node%=*}/status" '{"status": {"addresses": [{"type": "InternalIP", "address": "'"${node#*=}"'"}]}}'
                patch "${node%=*}" '{"spec": {"taints": null}}'
              done
