{{- $values := .Values.agent -}}
{{- $labels := include "switchyard.labels" "agent" -}}
{{- $arguments := list . }}
{{- with (.Values.drain | default dict).port }}
  {{- $arguments = concat $arguments (list (print "--drain-port=" (int .)) (print "--drain-timeout=" ($.Values.drain.timeout | default "15s"))) }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: switchyard-agent
  namespace: {{ .Release.Namespace }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ $values.maxUnavailable }}}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
      annotations:
        # The configuration is part of the pod, so that a change of it rolls out
        # gradually and sets the host up again. A ConfigMap would do neither.
        switchyard/config: |
          {{- include "switchyard.config" . | nindent 10 }}
    spec:
      {{- include "switchyard.pod" . | nindent 6 }}
      hostPID: {{ $values.hostPID }}
      serviceAccountName: switchyard-agent
      priorityClassName: system-node-critical
      nodeSelector:
        {{- include "switchyard.agentNodeSelector" . | nindent 8 }}
      {{- include "switchyard.agentPlacement" (list .) | nindent 6 }}
      initContainers:
        # Only a privileged container can set sysctls and load modules.
        - name: prepare-host
          {{- include "switchyard.agentContainer" . | nindent 10 }}
            - --init-only
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            {{- include "switchyard.nodeMounts" . | nindent 12 }}
      containers:
        - name: agent
          {{- include "switchyard.runningAgent" $arguments | nindent 10 }}
            {{- include "switchyard.nodeMounts" . | nindent 12 }}
      volumes:
        {{- include "switchyard.runningAgentVolumes" . | nindent 8 }}
        {{- include "switchyard.nodeVolumes" . | nindent 8 }}
