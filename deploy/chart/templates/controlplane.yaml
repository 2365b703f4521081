{{- $values := .Values.controlPlane -}}
{{- $labels := include "switchyard.labels" "controlplane" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: switchyard-controlplane
  namespace: {{ .Release.Namespace }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  minReadySeconds: 10
  strategy:
    # A replica holds its node's ports, so a small cluster has no room for a spare.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
    spec:
      {{- include "switchyard.pod" . | nindent 6 }}
      serviceAccountName: switchyard-controlplane
      priorityClassName: system-cluster-critical
      nodeSelector:
        {{- include "switchyard.linux" $values.nodeSelector | nindent 8 }}
      tolerations:
        # The first toleration that matches a taint decides. An evicted replica keeps its
        # host ports until its kubelet confirms, so the next one goes to another node.
        {{- range $key := list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
          {{- $given := false }}
          {{- range $values.tolerations }}
            {{- $given = or $given (and (eq (toString .key) $key) (eq (toString .effect) "NoExecute")) }}
          {{- end }}
          {{- if not $given }}
        - {key: {{ $key }}, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
          {{- end }}
        {{- end }}
        {{- with $values.startupTaint }}
        - {key: {{ quote . }}, operator: Exists}
        {{- end }}
        {{- with $values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      # The host ports already keep replicas on different nodes.
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- $labels | nindent 14 }}
      containers:
        - name: controlplane
          {{- include "switchyard.image" (list . "switchyard-controlplane" $values.tag) | nindent 10 }}
          command: [switchyard-controlplane]
          args:
            - {{ print "--master=" (include "switchyard.apiServer" .) | quote }}
            - --name=$(NODE_NAME)
            - --listen=:{{ $values.grpcPort }}
            - --http-listen=:{{ $values.httpPort }}
            - --service={{ .Release.Namespace }}/switchyard
            - --agent-service-account={{ .Release.Namespace }}/switchyard-agent
            - {{ print "--agent-node-selector=" (include "switchyard.agentNodes" .) | quote }}
            {{- with $values.startupTaint }}
            - --startup-taint={{ . }}
            {{- end }}
            {{- /* YAML reads a bare off as false. */}}
            {{- with kindIs "bool" $values.endpointGuard | ternary "off" $values.endpointGuard | default "report" }}
            {{- if ne . "report" }}
            - --endpoint-guard={{ . }}
            {{- end }}
            {{- end }}
            {{- if $values.tlsSecret }}
            - --tls-cert-file=/etc/switchyard/tls/tls.crt
            - --tls-key-file=/etc/switchyard/tls/tls.key
            - --ca-file=/etc/switchyard/tls/ca.crt
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: CPU_REQUEST
              valueFrom: {resourceFieldRef: {resource: requests.cpu}}
          ports:
            - {name: grpc, containerPort: {{ $values.grpcPort }}, hostPort: {{ $values.grpcPort }}}
            - {name: http, containerPort: {{ $values.httpPort }}, hostPort: {{ $values.httpPort }}}
          # The pod has no IP until its Node has an address.
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $values.httpPort }}, host: 127.0.0.1}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: {{ $values.httpPort }}, host: 127.0.0.1}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            {{- toYaml $values.resources | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: credentials, mountPath: /var/run/secrets/switchyard, readOnly: true}
            {{- if $values.tlsSecret }}
            - {name: tls, mountPath: /etc/switchyard/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: credentials
          projected:
            sources:
              - {{ include "switchyard.token" . }}
        {{- with $values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
---
# Nobody dials its ClusterIP: agents and replicas read its slices, and the slices
# of a headless Service are not watched.
apiVersion: v1
kind: Service
metadata:
  name: switchyard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  # A pod on a node that is not ready counts as not ready itself.
  publishNotReadyAddresses: true
  selector:
    {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: {{ $values.grpcPort }}}
    - {name: http, port: {{ $values.httpPort }}}
{{- range $family := list "IPv4" "IPv6" }}
---
# A replica with no pod IP is in none of the usual slices, and enters itself here.
# The endpoints and ports are left out, so that an upgrade does not overwrite them.
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: switchyard-bootstrap-{{ lower $family }}
  namespace: {{ $.Release.Namespace }}
  labels:
    kubernetes.io/service-name: switchyard
    endpointslice.kubernetes.io/managed-by: switchyard
addressType: {{ $family }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: switchyard-controlplane
  namespace: {{ .Release.Namespace }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
---
# The replicas fill in the CA's ConfigMap and Secret. They are made here because
# the right to create an object cannot be limited to one name.
apiVersion: v1
kind: ConfigMap
metadata:
  name: switchyard-ca
  namespace: {{ .Release.Namespace }}
---
apiVersion: v1
kind: Secret
metadata:
  name: switchyard-ca
  namespace: {{ .Release.Namespace }}
