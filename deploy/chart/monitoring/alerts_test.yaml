# promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: one replica goes, and the other is no longer ready
    interval: 1m
    input_series:
      - {series: 'switchyard_replicas{instance="a", state="serving"}', values: 2 stale}
      - {series: 'switchyard_replicas{instance="b", state="serving"}', values: 2 1x9 0x20}
    alert_rule_test:
      - {alertname: SwitchyardControlPlaneDown, eval_time: 10m}
      - alertname: SwitchyardControlPlaneDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No replica serves, so no node follows changes."}
  - name: a rolling update passes, and a replica that is unreachable and then missing does not
    interval: 1m
    input_series:
      - {series: 'switchyard_replicas{instance="a", state="serving"}', values: 2 1 1 2x11 1x20}
      - {series: 'switchyard_replicas{instance="a", state="unreachable"}', values: 0x14 1x4 0x15}
      - {series: 'switchyard_replicas{instance="a", state="missing"}', values: 0 1 1 0x16 1x15}
    alert_rule_test:
      - {alertname: SwitchyardReplicaMissing, eval_time: 12m}
      - {alertname: SwitchyardReplicaMissing, eval_time: 24m}
      - alertname: SwitchyardReplicaMissing
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "1 replica(s) are missing, unreachable or not ready."}
  - name: a replica that never gets ready counts once, though it knows of no other
    interval: 1m
    input_series:
      - {series: 'switchyard_replicas{instance="a", state="not_ready"}', values: 1x15}
      - {series: 'switchyard_replicas{instance="b", state="not_ready"}', values: 1x15}
      - {series: 'switchyard_replicas{instance="b", state="missing"}', values: 1x15}
    alert_rule_test:
      - alertname: SwitchyardReplicaMissing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "1 replica(s) are missing, unreachable or not ready."}
  - name: one replica loses the API server
    interval: 1m
    input_series:
      - {series: 'switchyard_api_contact_age_seconds{instance="a"}', values: 2x5 62+60x15}
      - {series: 'switchyard_api_contact_age_seconds{instance="b"}', values: 2x20}
    alert_rule_test:
      - {alertname: SwitchyardReplicaStale, eval_time: 7m}
      - alertname: SwitchyardReplicaStale
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Replica a has lost the API server."}
  - name: a short lag passes and a long one does not
    interval: 1m
    input_series:
      - {series: 'switchyard_max_lag_seconds', values: 0 45 45 0 45+60x15}
    alert_rule_test:
      - {alertname: SwitchyardNodeBehind, eval_time: 7m}
      - alertname: SwitchyardNodeBehind
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A node has kept a change waiting for over 30 seconds."}
  - name: writes keep failing
    interval: 1m
    input_series:
      - {series: 'switchyard_nodes{instance="a",state="failing"}', values: 0 2x15}
      - {series: 'switchyard_nodes{instance="a",state="in_sync"}', values: 9 7x15}
    alert_rule_test:
      - {alertname: SwitchyardNodeFailing, eval_time: 5m}
      - alertname: SwitchyardNodeFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "2 node(s) cannot write to the kernel, or refuse another cluster's view."}
  - name: only what all replicas see counts
    interval: 1m
    input_series:
      - {series: 'switchyard_nodes{instance="a",state="no_agent"}', values: 0x14 1x20}
      - {series: 'switchyard_nodes{instance="a",state="disconnected"}', values: 0x14 2x20}
      - {series: 'switchyard_nodes{instance="b",state="stale"}', values: 50x35}
    alert_rule_test:
      - {alertname: SwitchyardNodeWithoutAgent, eval_time: 20m}
      - alertname: SwitchyardNodeWithoutAgent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No agent follows changes on 3 node(s)."}
  - name: a conflict lasts
    interval: 1m
    input_series:
      - {series: 'switchyard_service_problems{reason="FrontendConflict"}', values: 0x4 1x20}
      - {series: 'switchyard_service_problems{reason="UnusableField"}', values: 1x25}
    alert_rule_test:
      - {alertname: SwitchyardServiceRefused, eval_time: 12m}
      - alertname: SwitchyardServiceRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, reason: FrontendConflict}
            exp_annotations: {summary: "Part of a Service is not forwarded (FrontendConflict)."}
  - name: many Services are emptied, which a replica that starts later does not see
    interval: 1m
    input_series:
      - {series: 'switchyard_outage_services{instance="a"}', values: 0x4 40x5 0x5}
      - {series: 'switchyard_outage_services{instance="b"}', values: 0x16}
      - {series: 'switchyard_held_endpoints{instance="a",mode="hold"}', values: 0x4 90x5 0x5}
    alert_rule_test:
      - {alertname: SwitchyardManyServicesWithoutEndpoints, eval_time: 4m}
      - {alertname: SwitchyardEndpointsHeld, eval_time: 12m}
      - alertname: SwitchyardManyServicesWithoutEndpoints
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "40 Services have lost all their endpoints together."}
      - alertname: SwitchyardEndpointsHeld
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, mode: hold}
            exp_annotations: {summary: "Kubernetes seems wrong about 90 endpoint(s), and the guard's mode is hold."}
  - name: one flush of both families passes and many do not
    interval: 1m
    input_series:
      - {series: 'switchyard_agent_drift_repairs_total{instance="a",found_by="flush",ip_family="IPv4"}', values: 0x40 1+1x20}
      - {series: 'switchyard_agent_drift_repairs_total{instance="b",found_by="flush",ip_family="IPv4"}', values: 0x30 1x30}
      - {series: 'switchyard_agent_drift_repairs_total{instance="b",found_by="flush",ip_family="IPv6"}', values: 0x30 1x30}
    alert_rule_test:
      - {alertname: SwitchyardDrift, eval_time: 40m}
      - alertname: SwitchyardDrift
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Something keeps changing the rules on a."}
  - name: one mismatch
    interval: 1m
    input_series:
      - {series: 'switchyard_agent_digest_mismatches_total', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: SwitchyardDigestMismatch, eval_time: 9m}
      - alertname: SwitchyardDigestMismatch
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "An update did not give an agent the view that its replica had."}
  - name: a certificate of an hour is not renewed
    interval: 1m
    input_series:
      - {series: 'switchyard_certificate_expiry_timestamp_seconds{instance="a",certificate="serving"}', values: 3600x60}
      - {series: 'switchyard_certificate_lifetime_seconds{instance="a",certificate="serving"}', values: 3600x60}
    alert_rule_test:
      - {alertname: SwitchyardCertificateExpiring, eval_time: 45m}
      - alertname: SwitchyardCertificateExpiring
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, certificate: serving}
            exp_annotations: {summary: "The serving certificate of a is not being renewed."}
