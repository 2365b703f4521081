{{/* These templates follow kube-proxy's DaemonSet to its settings. */}}

{{/* Takes a DaemonSet, and gives "true" if it is kube-proxy's, for Linux. */}}
{{- define "switchyard.isKubeProxy" -}}
{{- $pod := .spec.template.spec }}
{{- $osLabels := list "kubernetes.io/os" "beta.kubernetes.io/os" }}
{{- $windows := or (eq (dig "os" "name" "" $pod) "windows") (dig "securityContext" "windowsOptions" "hostProcess" false $pod) }}
{{- range $osLabels }}
  {{- $windows = or $windows (eq (dig "nodeSelector" . "" $pod) "windows") }}
{{- end }}
{{- $terms := dig "affinity" "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" list $pod }}
{{- $allowsLinux := not $terms }}
{{- range $terms }}
  {{- $allows := true }}
  {{- range .matchExpressions }}
    {{- if and (has .key $osLabels) (eq .operator (has "linux" .values | ternary "NotIn" "In")) }}{{ $allows = false }}{{ end }}
  {{- end }}
  {{- $allowsLinux = or $allowsLinux $allows }}
{{- end }}
{{- $names := list .metadata.name (dig "labels" "k8s-app" "" .metadata) (dig "labels" "k8s-app" "" .spec.template.metadata) }}
{{- if and (has "kube-proxy" $names) $allowsLinux (not $windows) }}true{{ end }}
{{- end }}

{{/*
Takes a "pod", its "container" and a "path" in that. Gives JSON with the parsed "file",
or with a "problem", and with "deleted" if the problem is that a ConfigMap is gone.
*/}}
{{- define "switchyard.mountedFile" -}}
{{- $path := ternary .path (printf "%s/%s" (.container.workingDir | default "") .path) (isAbs .path) | clean }}
{{- $mount := dict }}
{{- $mountPath := "" }}
{{- range .container.volumeMounts }}
  {{- $at := print "/" .mountPath | clean }}
  {{- if and (hasPrefix (print $at "/") (print $path "/")) (gt (len $at) (len $mountPath)) }}{{ $mount = . }}{{ $mountPath = $at }}{{ end }}
{{- end }}
{{- $volume := dict }}
{{- range .pod.volumes }}
  {{- if eq .name ($mount.name | default "") }}{{ $volume = . }}{{ end }}
{{- end }}
{{- $inVolume := printf "/%s/%s" ($mount.subPath | default "") (trimPrefix $mountPath $path) | clean | trimPrefix "/" }}

{{- $result := dict "problem" (printf "no ConfigMap of the volume %s holds %s" (toString $volume.name) $path) }}
{{- if or (contains "$(" .path) $mount.subPathExpr }}
  {{- $result = dict "problem" (printf "the path or the mount of %s refers to a variable" .path) }}
{{- else if not $volume }}
  {{- $result = dict "problem" (printf "%s is in no volume" $path) }}
{{- else if not (or $volume.configMap $volume.projected) }}
  {{- $kind := omit $volume "name" | keys | first }}
  {{- $result = dict "problem" (printf "%s is in a volume of the type %s%s, not in a ConfigMap" $path $kind (eq $kind "emptyDir" | ternary " (which an init container may fill)" "")) }}
{{- else }}
  {{- /* Of a projected volume's sources, the last that has the file wins. */}}
  {{- range $source := dig "projected" "sources" (list $volume) $volume }}
    {{- $reference := $source.configMap | default $source.secret | default dict }}
    {{- $key := ternary $inVolume "" (not $reference.items) }}
    {{- range $reference.items }}
      {{- if eq (clean .path) $inVolume }}{{ $key = .key }}{{ end }}
    {{- end }}
    {{- if and $key $source.configMap }}
      {{- $object := lookup "v1" "ConfigMap" "kube-system" $reference.name }}
      {{- with dig "data" $key (dig "binaryData" $key "" $object | b64dec) $object }}
        {{- $file := fromYaml . }}
        {{- $result = ternary (dict "file" $file) (dict "problem" (printf "%s in ConfigMap %s is not valid: %v" $key $reference.name $file.Error)) (not $file.Error) }}
      {{- end }}
      {{- if not (or $object $result.file) }}
        {{- $result = dict "problem" (printf "its ConfigMap %s does not exist" $reference.name) "deleted" true }}
      {{- end }}
    {{- else if and $key $source.secret (or $reference.items (not $result.file)) }}
      {{- $result = dict "problem" (printf "%s is in the secret %s, not in a ConfigMap" $path $reference.name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $result }}
{{- end }}

{{/*
Takes a "pod" and the table of "known" flags. Gives JSON with "config" or "problem",
and with "apiServer" or "apiServerProblem". "deleted" is as for a mounted file.
*/}}
{{- define "switchyard.kubeProxySettings" -}}
{{- $containers := list }}
{{- range .pod.containers }}
  {{- if or (eq .name "kube-proxy") (eq (len $.pod.containers) 1) }}
    {{- $containers = list . }}
    {{- break }}
  {{- else if list .command .args | toJson | regexMatch `["/ ]kube-proxy[" ]` }}
    {{- $containers = append $containers . }}
  {{- end }}
{{- end }}
{{- $line := dict "problem" "it is not clear which of its containers is kube-proxy" }}
{{- if eq (len $containers) 1 }}
  {{- $line = include "switchyard.kubeProxyArgs" (first $containers) | fromJson }}
{{- end }}
{{- if not $line.problem }}
  {{- $line = include "switchyard.parseFlags" (dict "words" $line.words "known" .known) | fromJson }}
{{- end }}

{{- $result := $line }}
{{- if not $line.problem }}
  {{- $where := dict "pod" .pod "container" (first $containers) }}
  {{- $kubeconfig := dig "kubeconfig" (list "") $line.flags | last }}
  {{- $result = dict }}
  {{- with dig "config" (list "") $line.flags | last }}
    {{- $result = include "switchyard.mountedFile" (set $where "path" .) | fromJson }}
    {{- if and (not $result.problem) (ne (toString $result.file.kind) "KubeProxyConfiguration") }}
      {{- $result = dict "problem" (printf "%s is not a KubeProxyConfiguration" .) }}
    {{- end }}
    {{- /* The file replaces --kubeconfig too. */}}
    {{- $kubeconfig = (($result.file).clientConnection).kubeconfig }}
  {{- end }}
  {{- if not $result.problem }}
    {{- $result = include "switchyard.applyFlags" (dict "flags" $line.flags "known" .known "file" $result.file) | fromJson }}
  {{- end }}

  {{- with dig "master" (list "") $line.flags | last }}
    {{- $_ := set $result "apiServer" . }}
  {{- else }}
    {{- with $kubeconfig }}
      {{- $read := include "switchyard.mountedFile" (set $where "path" .) | fromJson }}
      {{- $_ := set $result "apiServerProblem" $read.problem }}
      {{- $_ := include "switchyard.kubeconfigServer" ($read.file | default dict) | set $result "apiServer" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $result }}
{{- end }}

{{/* Takes a parsed kubeconfig, and gives the server of its current context, or of its only cluster. */}}
{{- define "switchyard.kubeconfigServer" -}}
{{- $current := "" }}
{{- range .contexts }}
  {{- if eq (toString .name) (get $ "current-context" | toString) }}{{ $current = (.context).cluster }}{{ end }}
{{- end }}
{{- $server := "" }}
{{- range .clusters }}
  {{- if or (eq (len $.clusters) 1) (eq (toString .name) (toString $current)) }}{{ $server = (.cluster).server | default "" }}{{ end }}
{{- end }}
{{- $server }}
{{- end }}
