{{/*
These templates read kube-proxy's command line. Each gives JSON with either its
result or a "problem", because a problem matters only if the values leave a gap.
*/}}

{{/* Takes a shell script, and gives its "words" if it is one plain command. */}}
{{- define "switchyard.shellWords" -}}
{{- $script := . | replace "\r\n" "\n" | replace "\\\n" "" | trim }}
{{- /* A node's name is one word, and is not needed. Any other variable could hold flags. */}}
{{- $script = regexReplaceAll `[ \t]--hostname[-_]override[= ]"?\$(\w+|\{\w+\}|\(\w+\))"?` $script " --hostname-override=node" }}
{{- $script = regexReplaceAll `^exec[ \t]+|([ \t]+[12]?>>?[ \t]*(&[12]|[\w./-]+))+$` $script "" }}
{{- $part := `[\w@%+=:,./\[\]-]+|'[^'$]*'|"[^"$\\\x60]*"` }}
{{- if regexMatch (printf `^(%s|[ \t])+$` $part) $script }}
  {{- $words := list }}
  {{- range regexFindAll (printf `(%s)+` $part) $script -1 }}
    {{- $words = regexReplaceAll `'([^']*)'|"([^"]*)"` . "${1}${2}" | append $words }}
  {{- end }}
  {{- dict "words" $words | toJson }}
{{- else }}
  {{- dict "problem" (printf "its shell script %q has variables, or is more than one plain command" .) | toJson }}
{{- end }}
{{- end }}

{{/* Takes a container, and gives the "words" that follow the program kube-proxy. */}}
{{- define "switchyard.kubeProxyArgs" -}}
{{- $words := concat (.command | default list) (.args | default list) | default list }}
{{- $result := dict "words" $words }}
{{- if and (eq (len $words) 3) (regexMatch `^(\S*/)?(ba|da|a)?sh -[eux]*c$` (initial $words | join " ")) }}
  {{- $result = include "switchyard.shellWords" (last $words) | fromJson }}
{{- end }}
{{- $program := first ($result.words | default list) | default "" }}
{{- if $result.problem }}
  {{- toJson $result }}
{{- else if eq (base $program) "kube-proxy" }}
  {{- dict "words" (rest $result.words) | toJson }}
{{- else if and (not .command) (hasPrefix "-" $program) }}
  {{- toJson $result }}
{{- else }}
  {{- dict "problem" (printf "its container runs %s, which may give kube-proxy any flags" ($program | default "the image's own command")) | toJson }}
{{- end }}
{{- end }}

{{/* Takes "words" and the table of "known" flags, and gives "flags": the values of each, by name. */}}
{{- define "switchyard.parseFlags" -}}
{{- $flags := dict }}
{{- $problem := "" }}
{{- $pending := "" }}
{{- range $word := .words }}
  {{- $name := "" }}
  {{- $value := "" }}
  {{- if $pending }}
    {{- $name = $pending }}{{ $value = $word }}{{ $pending = "" }}
  {{- else if regexMatch `^-v.` $word }}
    {{- $name = "v" }}{{ $value = trimPrefix "-v" $word | trimPrefix "=" }}
  {{- else if regexMatch `^--\w[\w-]*=` $word }}
    {{- $parts := trimPrefix "--" $word | splitn "=" 2 }}
    {{- $name = replace "_" "-" $parts._0 }}{{ $value = $parts._1 }}
  {{- else if regexMatch `^(-v|--\w[\w-]*)$` $word }}
    {{- $bare := trimAll "-" $word | replace "_" "-" }}
    {{- if eq (dig $bare "type" "bool" $.known) "bool" }}
      {{- $name = $bare }}{{ $value = "true" }}
    {{- else }}
      {{- $pending = $bare }}
    {{- end }}
  {{- else if $word }}
    {{- $problem = $problem | default (printf "its argument %q is not a flag that the chart knows" $word) }}
  {{- end }}
  {{- if $name }}
    {{- $_ := append (get $flags $name | default list) $value | set $flags $name }}
  {{- end }}
{{- end }}
{{- if $pending }}{{ $problem = printf "its flag --%s has no value" $pending }}{{ end }}
{{- ternary (dict "flags" $flags) (dict "problem" $problem) (not $problem) | toJson }}
{{- end }}

{{/* Takes "flags", the table of "known" flags and any "file", and gives the "config" that kube-proxy makes of them. */}}
{{- define "switchyard.applyFlags" -}}
{{- $config := .file | default (include "switchyard.emptyConfig" . | fromYaml) }}
{{- $problem := "" }}
{{- if and (not .file) (.flags | dig "bind-address" (list "") | last | contains ":") }}
  {{- /* In a file, an IPv6 bindAddress changes these defaults. As a flag it does not. */}}
  {{- $_ := merge $config (dict "healthzBindAddress" "0.0.0.0:10256" "metricsBindAddress" "127.0.0.1:10249") }}
{{- end }}
{{- range $name, $values := .flags }}
  {{- $flag := get $.known $name | default dict }}
  {{- $value := last $values }}
  {{- if and $.file (not $flag.overridesFile) }}
  {{- else if not $flag }}
    {{- $problem = printf "the chart cannot translate its flag --%s" $name }}
  {{- else if $flag.fields }}
    {{- $untranslatable := printf "the chart cannot translate its flag --%s=%s" $name $value }}
    {{- if join "," $values | contains "$(" }}
      {{- $problem = printf "its flag --%s=%s refers to a variable" $name (join "," $values) }}
    {{- else if eq $flag.type "list" }}
      {{- $value = join "," $values | splitList "," | compact }}
    {{- else if eq $flag.type "gates" }}
      {{- $value = dict }}
      {{- range join "," $values | nospace | splitList "," | compact }}
        {{- if not (regexMatch `^\w+=(?i:[01tf]|true|false)$` .) }}{{ $problem = $untranslatable }}{{ end }}
        {{- $_ := regexMatch `=[1tT]` . | set $value (splitList "=" . | first) }}
      {{- end }}
    {{- else if eq $flag.type "int" }}
      {{- if not (regexMatch `^-?(0|[1-9]\d{0,9})$` $value) }}{{ $problem = $untranslatable }}{{ end }}
      {{- $value = atoi $value }}
    {{- else if eq $flag.type "bool" }}
      {{- if not (regexMatch `^(?i:[01tf]|true|false)$` $value) }}{{ $problem = $untranslatable }}{{ end }}
      {{- $value = regexMatch `^[1tT]` $value }}
    {{- else if and (eq $flag.type "listener") (not $value) }}
      {{- /* A file cannot turn a server off: there, empty means the default. */}}
      {{- $problem = $untranslatable }}
    {{- end }}
    {{- range $flag.fields }}
      {{- $path := splitList "." . }}
      {{- $parent := $config }}
      {{- range initial $path }}
        {{- $parent = get (get $parent . | default dict | set $parent .) . }}
      {{- end }}
      {{- $_ := set $parent (last $path) $value }}
    {{- end }}
  {{- end }}
{{- end }}
{{- ternary (dict "config" $config) (dict "problem" $problem) (not $problem) | toJson }}
{{- end }}
