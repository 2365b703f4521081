{{/*
Gives JSON with kube-proxy's "config", as text, and its "apiServer", or with a "problem"
and an "apiServerProblem" that say why not. They come from its DaemonSets, which
"daemonSets" then names. With none they come from the usual ConfigMaps, or else from
the copy that the last install or upgrade made.
*/}}
{{- define "switchyard.inherited" -}}
{{- /* Several templates ask, and the cluster is read once so that all get the same answer. */}}
{{- if not (hasKey .Values "inherited") }}
  {{- $found := (lookup "v1" "ConfigMap" .Release.Namespace "switchyard-inherited").data | default dict }}
  {{- $daemonSets := list }}
  {{- range (lookup "apps/v1" "DaemonSet" "kube-system" "").items }}
    {{- if include "switchyard.isKubeProxy" . }}{{ $daemonSets = append $daemonSets . }}{{ end }}
  {{- end }}
  {{- if $daemonSets }}
    {{- include "switchyard.inheritFromDaemonSets" (dict "found" $found "daemonSets" $daemonSets "known" (.Files.Get "kube-proxy-flags.yaml" | fromYaml)) }}
  {{- else if not $found.daemonSets }}
    {{- /* A ConfigMap that a DaemonSet left behind may never have been in use. */}}
    {{- include "switchyard.inheritFromConfigMaps" $found }}
  {{- end }}
  {{- $_ := set .Values "inherited" $found }}
{{- end }}
{{- toJson .Values.inherited }}
{{- end }}

{{/* Writes into "found" what the "daemonSets" agree on. */}}
{{- define "switchyard.inheritFromDaemonSets" -}}
{{- $found := .found }}
{{- $names := list }}
{{- $configs := list }}
{{- $servers := list }}
{{- range .daemonSets }}
  {{- $name := print "kube-system/" .metadata.name }}
  {{- $names = append $names $name }}
  {{- $settings := include "switchyard.kubeProxySettings" (dict "pod" .spec.template.spec "known" $.known) | fromJson }}
  {{- if $settings.config }}
    {{- $configs = omit $settings.config "clientConnection" | toYaml | append $configs | uniq }}
  {{- else if not (and $settings.deleted $found.config) }}
    {{- $_ := printf "in DaemonSet %s, %s" $name $settings.problem | set $found "problem" }}
  {{- end }}
  {{- if $settings.apiServer }}
    {{- $servers = append $servers $settings.apiServer | uniq }}
  {{- else }}
    {{- $_ := coalesce $settings.apiServerProblem $settings.problem "no flag or kubeconfig gives one" | printf "in DaemonSet %s, %s" $name | set $found "apiServerProblem" }}
  {{- end }}
{{- end }}
{{- $_ := join ", " $names | set $found "daemonSets" }}
{{- if gt (len $configs) 1 }}
  {{- $_ := printf "the DaemonSets %s differ in their settings" $found.daemonSets | set $found "problem" }}
{{- else if and $configs (not $found.problem) }}
  {{- $_ := first $configs | set $found "config" }}
{{- end }}
{{- if gt (len $servers) 1 }}
  {{- $_ := printf "the DaemonSets %s differ in theirs" $found.daemonSets | set $found "apiServerProblem" }}
{{- else if $servers }}
  {{- $_ := first $servers | set $found "apiServer" }}
{{- end }}
{{- end }}

{{/* Writes into its argument what the ConfigMaps with the usual names say. */}}
{{- define "switchyard.inheritFromConfigMaps" -}}
{{- range $name := list "kube-proxy-config" "kube-proxy" }}
  {{- range $text := (lookup "v1" "ConfigMap" "kube-system" $name).data }}
    {{- $file := fromYaml $text }}
    {{- if eq (toString $file.kind) "KubeProxyConfiguration" }}
      {{- $_ := toYaml $file | set $ "config" }}
    {{- else if $file.clusters }}
      {{- with include "switchyard.kubeconfigServer" $file }}{{ $_ := set $ "apiServer" . }}{{ end }}
    {{- else if contains "KubeProxyConfiguration" $text }}
      {{- $_ := printf "ConfigMap kube-system/%s is not valid: %v" $name ($file.Error | default "its first document is of another kind") | set $ "problem" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "switchyard.emptyConfig" -}}
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
{{- end }}

{{/* The agents' KubeProxyConfiguration. They have credentials of their own. */}}
{{- define "switchyard.config" -}}
{{- $config := include "switchyard.emptyConfig" . | fromYaml }}
{{- if .Values.agent.inheritConfig }}
  {{- $inherited := include "switchyard.inherited" . | fromJson }}
  {{- with $inherited.problem }}
    {{- fail (printf "cannot take kube-proxy's configuration: %s. Put its settings in agent.config, and set agent.inheritConfig=false" .) }}
  {{- end }}
  {{- with $inherited.config }}{{ $config = omit (fromYaml .) "clientConnection" }}{{ end }}
{{- end }}
{{- mergeOverwrite $config (.Values.agent.config | default dict) | toYaml }}
{{- end }}
