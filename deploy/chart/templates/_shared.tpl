{{/* The labels of one component's pods. */}}
{{- define "switchyard.labels" -}}
app.kubernetes.io/name: switchyard
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes the root, a program's name, and a tag that may be empty. */}}
{{- define "switchyard.image" -}}
{{- $root := index . 0 }}
{{- $image := $root.Values.image }}
{{- $name := compact (list (trimSuffix "/" $image.registry) (index . 1)) | join "/" -}}
image: {{ printf "%s:%s" $name (coalesce (index . 2) $image.tag $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* No pod may depend on Services, cluster DNS or the pod network. */}}
{{- define "switchyard.pod" -}}
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Adds the operating system to a node selector. */}}
{{- define "switchyard.linux" -}}
{{ merge (dict "kubernetes.io/os" "linux") . | toYaml }}
{{- end }}

{{/* The label that stops a node's agent and removes its rules. */}}
{{- define "switchyard.cleanupLabel" }}switchyard/cleanup{{ end }}

{{/* The label that starts a node's agent during a migration. */}}
{{- define "switchyard.agentLabel" }}switchyard/agent{{ end }}

{{/* The node selector of the live agents. */}}
{{- define "switchyard.agentNodeSelector" -}}
{{- $moved := .Values.agent.shadow | empty | ternary dict (dict (include "switchyard.agentLabel" .) "on") -}}
{{ include "switchyard.linux" (merge $moved (.Values.agent.nodeSelector | default dict)) }}
{{- end }}

{{/* The agents' nodes, as a label selector. The schema keeps its syntax out of keys and values. */}}
{{- define "switchyard.agentNodes" -}}
{{- range $key, $value := include "switchyard.agentNodeSelector" . | fromYaml }}{{ $key }}={{ $value }},{{ end -}}
{{ include "switchyard.cleanupLabel" . }}!=true
{{- range .Values.agent.nodeSelectorExpressions -}}
  ,{{ if eq .operator "DoesNotExist" }}!{{ end }}{{ .key }}{{ if .values }} {{ lower .operator }} ({{ join "," .values }}){{ end }}
{{- end }}
{{- end }}

{{- define "switchyard.token" -}}
serviceAccountToken: {path: token, audience: switchyard, expirationSeconds: 3600}
{{- end }}

{{- define "switchyard.configVolume" -}}
- name: config
  downwardAPI:
    items:
      - path: config.conf
        fieldRef: {fieldPath: "metadata.annotations['switchyard/config']"}
{{- end }}

{{/* The volumes that the agent and the clean-up share. */}}
{{- define "switchyard.nodeVolumes" -}}
{{ include "switchyard.configVolume" . }}
- name: state
  hostPath: {path: {{ quote .Values.agent.stateDir }}, type: DirectoryOrCreate}
- name: xtables-lock
  hostPath: {path: /run/xtables.lock, type: FileOrCreate}
{{- end }}

{{- define "switchyard.nodeMounts" -}}
- {name: config, mountPath: /etc/switchyard, readOnly: true}
- {name: state, mountPath: /var/lib/switchyard}
- {name: xtables-lock, mountPath: /run/xtables.lock}
{{- end }}
