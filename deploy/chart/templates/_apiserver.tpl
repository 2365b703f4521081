{{/* The API server's URL. It fails unless that can work before Services do. */}}
{{- define "switchyard.apiServer" -}}
{{- $url := .Values.apiServer }}
{{- $problem := "" }}
{{- if not $url }}
  {{- $inherited := include "switchyard.inherited" . | fromJson }}
  {{- $url = $inherited.apiServer | default "" }}
  {{- if not $url }}
    {{- $problem = print "cannot take kube-proxy's: " ($inherited.apiServerProblem | default "no DaemonSet or ConfigMap gives one") }}
  {{- else if not (contains "://" $url) }}
    {{- $url = print "https://" $url }}
  {{- end }}
{{- end }}

{{- $form := `^https://(?:([\w.-]+)|\[([0-9A-Fa-f:.]+)\])(:\d+)?(/[\w./~%-]*)?$` }}
{{- $host := regexReplaceAll $form $url "${1}${2}" | trimSuffix "." }}
{{- if $problem }}
{{- else if or (not (regexMatch $form $url)) (regexMatch `__|^[^a-z]*_[^a-z]*$|^API-SERVER-ADDRESS$` $host) }}
  {{- $problem = printf "%q is a placeholder, or no HTTPS URL" $url }}
{{- else if regexMatch `^kubernetes(\.default(\..*)?)?$` (lower $host) }}
  {{- $problem = printf "%s names the kubernetes Service, which depends on Switchyard" $url }}
{{- else }}
  {{- range dig "spec" "clusterIPs" list (lookup "v1" "Service" "default" "kubernetes") }}
    {{- if eq (include "switchyard.comparableIP" .) (include "switchyard.comparableIP" $host) }}
      {{- $problem = printf "%s is the ClusterIP of the kubernetes Service, which depends on Switchyard" $url }}
    {{- end }}
  {{- end }}
{{- end }}
{{- with $problem }}
  {{- fail (print "set apiServer to the API server's real URL, such as https://10.0.0.1:6443: " .) }}
{{- end }}
{{- $url }}
{{- end }}

{{/* Gives one spelling for an IPv6 address: eight groups with no leading zeros. */}}
{{- define "switchyard.comparableIP" -}}
{{- $groups := splitList ":" . | compact | len }}
{{- $zeros := repeat (sub 8 $groups | max 0 | int) "0:" }}
{{- regexReplaceAll `\b0+(\w)` (lower . | replace "::" (print ":" $zeros) | trimAll ":") "${1}" }}
{{- end }}
