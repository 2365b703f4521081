{{/* What every container that runs the agent has. It ends in the list of arguments. */}}
{{- define "switchyard.agentContainer" -}}
{{ include "switchyard.image" (list . "switchyard-agent" "") }}
command: [switchyard-agent]
env:
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  - {name: SWITCHYARD_HOST_ROOT, value: /host}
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

{{/* The container of a running agent, live or shadow. Takes the root and further arguments, and ends in the list of mounts. */}}
{{- define "switchyard.runningAgent" -}}
{{- $root := first . }}
{{- $values := $root.Values.agent }}
{{- $exposed := or $values.exposeMetrics $root.Values.monitoring.podMonitors -}}
{{ include "switchyard.agentContainer" $root }}
  - {{ print "--master=" (include "switchyard.apiServer" $root) | quote }}
  - --control-plane-service={{ $root.Release.Namespace }}/switchyard
  - --status-bind-address={{ ternary "[$(NODE_IP)]" "127.0.0.1" $exposed }}:{{ $values.statusPort }}
  {{- range rest . }}
  - {{ . }}
  {{- end }}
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
  # `switchyard check` reads these.
  - {name: modules, mountPath: /lib/modules, readOnly: true}
  - {name: programs, mountPath: /host/usr, readOnly: true}
  {{- if $values.shadow }}
  - {name: cni, mountPath: /host/etc/cni/net.d, readOnly: true}
  {{- end }}
{{- end }}

{{/* The volumes that the container above mounts. */}}
{{- define "switchyard.runningAgentVolumes" -}}
- name: credentials
  projected:
    sources:
      - {{ include "switchyard.token" . }}
      - configMap: {name: switchyard-ca, optional: true}
- name: modules
  hostPath: {path: /lib/modules}
- name: programs
  hostPath: {path: /usr}
{{- if .Values.agent.shadow }}
- name: cni
  hostPath: {path: /etc/cni/net.d}
{{- end }}
{{- end }}

{{/* Where agents may run. Takes the root and further expressions. */}}
{{- define "switchyard.agentPlacement" -}}
{{- $root := first . -}}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: {{ include "switchyard.cleanupLabel" . }}, operator: NotIn, values: ["true"]}
            {{- range concat ($root.Values.agent.nodeSelectorExpressions | default list) (rest .) }}
            - {{ toJson . }}
            {{- end }}
tolerations:
  {{- with $root.Values.controlPlane.startupTaint }}
  - {key: {{ quote . }}, operator: Exists}
  {{- end }}
  {{- with $root.Values.agent.tolerations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
