{{- with pick (include "switchyard.inherited" . | fromJson) "apiServer" "config" "daemonSets" }}
# A copy of kube-proxy's settings, for upgrades after it has been removed.
apiVersion: v1
kind: ConfigMap
metadata:
  name: switchyard-inherited
  namespace: {{ $.Release.Namespace }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
