{{- if .Values.agent.shadow }}
{{- $labels := include "switchyard.labels" "shadow" }}
{{- $agentLabel := include "switchyard.agentLabel" . -}}
# Agents that change nothing, on the nodes that have not moved. They claim the live
# agent's port, so a node never has both.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: switchyard-shadow
  namespace: {{ .Release.Namespace }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ .Values.agent.maxUnavailable }}}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
      annotations:
        switchyard/config: |
          {{- include "switchyard.config" . | nindent 10 }}
    spec:
      {{- include "switchyard.pod" . | nindent 6 }}
      serviceAccountName: switchyard-agent
      nodeSelector:
        {{- omit (include "switchyard.agentNodeSelector" . | fromYaml) $agentLabel | toYaml | nindent 8 }}
      {{- include "switchyard.agentPlacement" (list . (dict "key" $agentLabel "operator" "NotIn" "values" (list "on"))) | nindent 6 }}
      containers:
        - name: shadow
          {{- include "switchyard.runningAgent" (list . "--shadow") | nindent 10 }}
            - {name: config, mountPath: /etc/switchyard, readOnly: true}
      volumes:
        {{- include "switchyard.runningAgentVolumes" . | nindent 8 }}
        {{- include "switchyard.configVolume" . | nindent 8 }}
{{- end }}
