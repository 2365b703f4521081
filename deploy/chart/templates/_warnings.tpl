{{/* The warnings that the notes give about moving from kube-proxy. */}}
{{- define "switchyard.warnings" -}}
{{- $config := include "switchyard.config" . | fromYaml }}
{{- $mode := $config.mode | default "iptables" }}
{{- /* IPVS and auto modes masquerade by the section of iptables. */}}
{{- $used := ternary "nftables" "iptables" (eq $mode "nftables") }}
{{- $unused := ternary "iptables" "nftables" (eq $mode "nftables") }}
{{- range $field, $default := dict "masqueradeAll" "false" "masqueradeBit" "14" }}
  {{- $values := dict }}
  {{- range $section := list $used $unused }}
    {{- $value := get $config $section | default dict | dig $field nil }}
    {{- $_ := ternary $default (toString $value) (kindIs "invalid" $value) | set $values $section }}
  {{- end }}
  {{- if not (has (get $values $unused) (list $default (get $values $used))) }}

WARNING: {{ $unused }}.{{ $field }} is {{ get $values $unused }}, but {{ $mode }} mode ignores it and uses {{ get $values $used }}.
To keep it, add --set agent.config.{{ $used }}.{{ $field }}={{ get $values $unused }}
  {{- end }}
{{- end }}
{{- $theirs := (include "switchyard.inherited" . | fromJson).config | default "" | fromYaml }}
{{- $apis := .Capabilities.APIVersions }}
{{- if and (eq (toString $theirs.mode) "nftables") (or ($apis.Has "crd.projectcalico.org/v1") ($apis.Has "projectcalico.org/v3")) }}

WARNING: this cluster has Calico, and kube-proxy's mode is nftables. With NFTablesMode=Auto,
Calico changes to iptables on each node where the agent removes kube-proxy's table. Before
you stop kube-proxy, set nftablesMode: Enabled, as docs/check.md says under "Calico".
{{- end }}
{{- end }}
