{{- /* `switchyard explain --probe` has agents open connections, so it has a right and an account of its own. */ -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: switchyard-probe
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: switchyard-probe
rules:
  - {apiGroups: [switchyard-proxy.github.io], resources: [fleet, probes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: switchyard-probe
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: switchyard-probe}
subjects:
  - {kind: ServiceAccount, name: switchyard-probe, namespace: {{ .Release.Namespace }}}
  {{- with .Values.inspect.probeSubjects }}
  {{- toYaml . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: switchyard-probe
  namespace: {{ $.Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [switchyard-probe], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: switchyard-probe
  namespace: {{ $.Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: switchyard-probe}
subjects:
  {{- toYaml . | nindent 2 }}
  {{- end }}
