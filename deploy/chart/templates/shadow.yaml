{{- if .Values.agent.shadow }}
{{- $labels := include "switchyard.labels" "shadow" }}
{{- $agentLabel := include "switchyard.agentLabel" . }}
{{- with lookup "apps/v1" "DaemonSet" .Release.Namespace "switchyard-agent" }}
  {{- if not (hasKey .spec.template.spec.nodeSelector $agentLabel) }}
    {{- range (lookup "v1" "Node" "" "").items }}
      {{- if ne (dig "labels" $agentLabel "" .metadata) "on" }}
        {{- fail (printf "agent.shadow=true would stop the agents on nodes such as %s, whose rules would then follow no change. To keep them, first run: kubectl label nodes --all %s=on" .metadata.name $agentLabel) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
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
