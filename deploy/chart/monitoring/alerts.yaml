# docs/runbook.md has an entry for each alert. Every replica reports the whole
# fleet, and one that is cut off sees it too darkly, so the lowest count is taken.
groups:
  - name: switchyard
    rules:
      - alert: SwitchyardControlPlaneDown
        expr: absent(switchyard_replicas{state="serving"} > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica serves, so no node follows changes."
      - alert: SwitchyardReplicaMissing
        expr: min(sum without (state) (switchyard_replicas{state=~"missing|unreachable|not_ready"})) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replica(s) are missing, unreachable or not ready."
      - alert: SwitchyardReplicaStale
        expr: switchyard_api_contact_age_seconds > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.instance }} has lost the API server."
      - alert: SwitchyardNodeBehind
        expr: max(switchyard_max_lag_seconds) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A node has kept a change waiting for over 30 seconds."
      - alert: SwitchyardNodeFailing
        expr: min(switchyard_nodes{state="failing"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} node(s) cannot write to the kernel, or refuse another cluster's view."
      - alert: SwitchyardNodeWithoutAgent
        expr: min(sum without (state) (switchyard_nodes{state=~"no_agent|disconnected|stale"})) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No agent follows changes on {{ $value }} node(s)."
      - alert: SwitchyardServiceRefused
        expr: max by (reason) (switchyard_service_problems{reason=~"FrontendConflict|FrontendReserved|LimitExceeded"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Part of a Service is not forwarded ({{ $labels.reason }})."
      - alert: SwitchyardManyServicesWithoutEndpoints
        expr: max(switchyard_outage_services) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} Services have lost all their endpoints together."
      - alert: SwitchyardEndpointsHeld
        expr: max by (mode) (switchyard_held_endpoints) > 0
        labels: {severity: warning}
        annotations:
          summary: "Kubernetes seems wrong about {{ $value }} endpoint(s), and the guard's mode is {{ $labels.mode }}."
      - alert: SwitchyardDrift
        expr: sum without (found_by, ip_family) (increase(switchyard_agent_drift_repairs_total[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Something keeps changing the rules on {{ $labels.instance }}."
      - alert: SwitchyardDigestMismatch
        expr: sum(increase(switchyard_agent_digest_mismatches_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "An update did not give an agent the view that its replica had."
      - alert: SwitchyardCertificateExpiring
        expr: (switchyard_certificate_expiry_timestamp_seconds - time()) / switchyard_certificate_lifetime_seconds < 0.2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} is not being renewed."
