{{- $drain := .Values.drain | default dict }}
{{- if $drain.inject }}
{{- $api := "" }}
{{- range $version := list "v1alpha1" "v1beta1" "v1" }}
  {{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" $version) }}
    {{- $api = print "admissionregistration.k8s.io/" $version }}
  {{- end }}
{{- end }}
{{- if not $drain.port }}
  {{- fail "drain.inject adds a hook that nothing would answer: set drain.port too, usually to 10283" }}
{{- else if not $api }}
  {{- fail "drain.inject needs MutatingAdmissionPolicy, which this cluster does not serve: turn that API on, or add the hook to your pods yourself. For helm template, name it with --api-versions" }}
{{- end }}
{{- $least := $drain.minHold | default "0s" }}
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: switchyard-drain
spec:
  # A pod without the hook is better than no pod.
  failurePolicy: Ignore
  # Sidecars that a webhook adds later get the hook too.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    namespaceSelector:
      matchLabels: {switchyard/drain: "on"}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    # The kubelet cannot make this call for a pod on the host's network.
    - name: has-its-own-address
      expression: "!object.spec.?hostNetwork.orValue(false)"
    - name: is-not-for-windows
      expression: "object.spec.?os.name.orValue('linux') == 'linux'"
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: |
          Object{spec: Object.spec{containers: object.spec.containers.filter(c, !c.?lifecycle.preStop.hasValue()).map(c,
            Object.spec.containers{name: c.name, lifecycle: Object.spec.containers.lifecycle{preStop: Object.spec.containers.lifecycle.preStop{
              httpGet: Object.spec.containers.lifecycle.preStop.httpGet{port: {{ int $drain.port }}, path: '/drain{{ if ne $least "0s" }}?min={{ $least }}{{ end }}', scheme: 'HTTP'}
            }}})}}
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: switchyard-drain
spec:
  policyName: switchyard-drain
{{- end }}
