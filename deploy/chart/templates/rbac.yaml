{{- $namespace := .Release.Namespace -}}
{{- range $account := list "controlplane" "agent" "inspect" }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" (print "switchyard-" $account) "namespace" $namespace) }}
{{- if eq $account "inspect" }}{{ $subjects = concat $subjects $.Values.inspect.subjects }}{{ end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: switchyard-{{ $account }}
  namespace: {{ $namespace }}
{{- /* The inspecting account gets no Role: its tokens must not be able to make more. */}}
{{- with eq $account "inspect" | ternary $.Values.inspect.subjects $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: switchyard-{{ $account }}
  namespace: {{ $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: switchyard-{{ $account }}}
subjects:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- if ne $account "agent" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: switchyard-{{ $account }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: switchyard-{{ $account }}}
subjects:
  {{- toYaml $subjects | nindent 2 }}
{{- end }}
{{- end }}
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
  {{- if .Values.controlPlane.startupTaint }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  {{- end }}
  # Calls to the other replicas.
  - {apiGroups: [switchyard-proxy.github.io], resources: [replicas], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: switchyard-controlplane
  namespace: {{ $namespace }}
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
  namespace: {{ $namespace }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [switchyard-ca], verbs: [get]}
---
# Reading the fleet's state and every node's view.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: switchyard-inspect
rules:
  - {apiGroups: [switchyard-proxy.github.io], resources: [fleet], verbs: [get]}
---
# What the switchyard command needs to find a replica, reach it and get a token.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: switchyard-inspect
  namespace: {{ $namespace }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [switchyard-ca], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [services], resourceNames: [switchyard], verbs: [get]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [switchyard-inspect], verbs: [create]}
