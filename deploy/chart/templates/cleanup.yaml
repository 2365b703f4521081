{{- $labels := include "switchyard.labels" "cleanup" -}}
{{- $image := include "switchyard.image" (list . "switchyard-agent" "") -}}
{{- /* The value is absent after an upgrade from 0.1.0 with --reuse-values. */ -}}
{{- $wait := dig "waitForKubeProxy" true (.Values.cleanup | default dict) -}}
# For rolling back. It runs only on nodes with its label, needs neither the control
# plane nor the API server, and turns ready once Switchyard's rules are gone.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: switchyard-cleanup
  namespace: {{ .Release.Namespace }}
  labels:
    {{- $labels | nindent 4 }}
  annotations:
    # Rules outlive `helm uninstall`, so the means to remove them must too.
    helm.sh/resource-policy: keep
spec:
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
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 1
      nodeSelector:
        {{- include "switchyard.linux" (dict (include "switchyard.cleanupLabel" .) "true") | nindent 8 }}
      tolerations:
        - operator: Exists
      initContainers:
        - name: cleanup
          {{- $image | nindent 10 }}
          command: [switchyard-agent]
          args: [--cleanup, --config=/etc/switchyard/config.conf]
          {{- if $wait }}
          env:
            - {name: SWITCHYARD_AWAIT_KUBE_PROXY, value: "true"}
          {{- end }}
          # It may have to turn route_localnet off.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            {{- include "switchyard.nodeMounts" . | nindent 12 }}
      containers:
        - name: done
          {{- $image | nindent 10 }}
          command: [sleep, infinity]
          # Nothing listens here. Claiming the agent's port keeps this pod off the node
          # until the agent has stopped, which would otherwise put its rules back.
          ports:
            - {containerPort: {{ .Values.agent.statusPort }}, hostPort: {{ .Values.agent.statusPort }}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        {{- include "switchyard.nodeVolumes" . | nindent 8 }}
---
# Helm prints no notes when it uninstalls, but it names the objects that it keeps.
apiVersion: v1
kind: ConfigMap
metadata:
  name: switchyard-rules-stay-on-nodes-until-cleaned-up
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/resource-policy: keep
data:
  README: |
    Uninstalling Switchyard leaves its rules on the nodes, where they no longer follow changes.
    {{- if $wait }}
    To remove them, start kube-proxy on every node. The clean-up waits for its rules. Then run:
    {{- else }}
    To remove them, start another proxy on every node, or Services will stop working. Then run:
    {{- end }}

      kubectl label nodes --all {{ include "switchyard.cleanupLabel" . }}=true
      kubectl -n {{ .Release.Namespace }} get pods -l app.kubernetes.io/name=switchyard,app.kubernetes.io/component=cleanup -o wide

    When every node that ran an agent has a ready pod in that list, run:

      kubectl label nodes --all {{ include "switchyard.cleanupLabel" . }}-
      kubectl -n {{ .Release.Namespace }} delete daemonset/switchyard-cleanup configmap/switchyard-rules-stay-on-nodes-until-cleaned-up
    {{- if $wait }}

    If kube-proxy is not coming back, run this first:

      kubectl -n {{ .Release.Namespace }} patch daemonset/switchyard-cleanup --type=json -p '[{"op": "remove", "path": "/spec/template/spec/initContainers/0/env"}]'
    {{- end }}
