{{- $values := .Values.agent -}}
{{- $labels := include "switchyard.labels" "agent" -}}
{{- $exposed := or $values.exposeMetrics .Values.monitoring.podMonitors -}}

{{- define "switchyard.agentContainer" -}}
{{ include "switchyard.image" (list . "switchyard-agent" "") }}
command: [switchyard-agent]
env:
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  {{- if or .Values.agent.exposeMetrics .Values.monitoring.podMonitors (toJson .Values.agent.extraArgs | contains "$(NODE_IP)") }}
  # This is empty until the Node has an address. With status.hostIP the pod would not start.
  - name: NODE_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- end }}
resources:
  {{- toYaml .Values.agent.resources | nindent 2 }}
args:
  - --config=/etc/switchyard/config.conf
  - --hostname-override=$(NODE_NAME)
  {{- range .Values.agent.extraArgs }}
  - {{ quote . }}
  {{- end }}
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
        {{- include "switchyard.linux" $values.nodeSelector | nindent 8 }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: {{ include "switchyard.cleanupLabel" . }}, operator: NotIn, values: ["true"]}
                  {{- range $values.nodeSelectorExpressions }}
                  - {{ toJson . }}
                  {{- end }}
      tolerations:
        {{- toYaml $values.tolerations | nindent 8 }}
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
          {{- include "switchyard.agentContainer" . | nindent 10 }}
            - {{ print "--master=" (include "switchyard.apiServer" .) | quote }}
            - --control-plane-service={{ .Release.Namespace }}/switchyard
            - --status-bind-address={{ ternary "[$(NODE_IP)]" "127.0.0.1" $exposed }}:{{ $values.statusPort }}
          ports:
            - {name: status, containerPort: {{ $values.statusPort }}, hostPort: {{ $values.statusPort }}}
          # Ports 10256 and 10249 would not do: kube-proxy holds them until it stops.
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $values.statusPort }}{{ if not $exposed }}, host: 127.0.0.1{{ end }}}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: {{ $values.statusPort }}{{ if not $exposed }}, host: 127.0.0.1{{ end }}}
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
            {{- include "switchyard.nodeMounts" . | nindent 12 }}
      volumes:
        - name: credentials
          projected:
            sources:
              - {{ include "switchyard.token" . }}
              - configMap: {name: switchyard-ca, optional: true}
        - name: modules
          hostPath: {path: /lib/modules}
        {{- include "switchyard.nodeVolumes" . | nindent 8 }}
