# Each alert has an entry in docs/runbook.md, and tests in rules.test.yaml.
#
# A sweep is its `sweep` and `out` labels. It may resume in another pod, so no rule keeps `instance`.
# Incidents are told by their time and not by a counter's increase: that also catches one from before the
# first scrape, outlasts the sweep's end, and does not fire again on a resume.
groups:
  - name: orchestrate
    rules:
      - alert: OrchestrateBreach
        expr: |
          time() - max by (sweep, out) (max_over_time(orchestrate_incident_timestamp_seconds{kind="breach"}[1h])) < 3600
        labels: {severity: critical}
        annotations:
          summary: A sandbox of {{ $labels.sweep }} failed an isolation probe.
          description: Its agent was not started. `orchestrate status {{ $labels.out }}` names the try.
          runbook: docs/runbook.md#orchestratebreach

      - alert: OrchestrateLeak
        expr: |
          time() - max by (sweep, out) (max_over_time(orchestrate_incident_timestamp_seconds{kind="leak"}[1h])) < 3600
        labels: {severity: critical}
        annotations:
          summary: The scan found a leak in {{ $labels.sweep }}.
          description: The try is quarantined. `orchestrate status {{ $labels.out }}` names it.
          runbook: docs/runbook.md#orchestrateleak

      # An agent at work may be silent for as long as its time cap.
      - alert: OrchestrateStalled
        expr: |
          max by (sweep, out) (
            time() - orchestrate_progress_timestamp_seconds - orchestrate_quiet_allowance_seconds > 1800
            and orchestrate_ended_timestamp_seconds == 0
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sweep }} has stalled."
          description: No call was answered and no try was finished for 30 minutes more than any running agent may take.
          runbook: docs/runbook.md#orchestratestalled

      - alert: OrchestrateDriverGone
        expr: |
          time() - max by (sweep, out) (max_over_time(orchestrate_heartbeat_timestamp_seconds[2h])) > 600
          unless
          max by (sweep, out) (max_over_time(orchestrate_ended_timestamp_seconds[2h]))
            >= max by (sweep, out) (max_over_time(orchestrate_heartbeat_timestamp_seconds[2h]))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sweep }} stopped before its end, and has not resumed."
          description: Its driver has not been heard from for 10 minutes.
          runbook: docs/runbook.md#orchestratedrivergone

      # Running tries have their worst case set aside, so the budget can only stop those that wait.
      - alert: OrchestrateBudgetBurn
        expr: |
          (
            sum by (sweep, out) (max by (sweep, out, model, purpose, billing) (orchestrate_spend_dollars_total))
              / max by (sweep, out) (orchestrate_budget_dollars) > 0.25
            and max by (sweep, out) (orchestrate_projected_spend_dollars / orchestrate_budget_dollars) > 1
            or
            sum by (sweep, out) (max by (sweep, out, model, purpose, billing) (orchestrate_spend_dollars_total))
              / max by (sweep, out) (orchestrate_budget_dollars) > 0.9
          )
          and max by (sweep, out) (orchestrate_attempts{state="waiting"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sweep }} is likely to use up its budget before its end."
          description: It has spent {{ $value | humanizePercentage }} of it.
          runbook: docs/runbook.md#orchestratebudgetburn

      - alert: OrchestrateProviderOutage
        expr: |
          sum by (sweep, out, provider) (rate(orchestrate_calls_total{outcome=~"unavailable|broken"}[5m]))
            / sum by (sweep, out, provider) (rate(orchestrate_calls_total{outcome=~"unavailable|broken|answered"}[5m]))
            > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Provider {{ $labels.provider }} is not answering {{ $labels.sweep }}.
          description: "{{ $value | humanizePercentage }} of its requests fail. Tries wait, and are void if it lasts."
          runbook: docs/runbook.md#orchestrateprovideroutage

      - alert: OrchestrateRunnerLost
        expr: |
          time() - max by (sweep, out) (max_over_time(orchestrate_incident_timestamp_seconds{kind="lost_runner"}[15m])) < 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sweep }} lost a runner."
          description: Its tries are void, and are made again.
          runbook: docs/runbook.md#orchestraterunnerlost

      - alert: OrchestrateStoreDown
        expr: max by (sweep, out) (orchestrate_store_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sweep }} cannot write to {{ $labels.out }}."
          description: Its tries are paused. After 10 minutes the sweep exits.
          runbook: docs/runbook.md#orchestratestoredown

      - alert: OrchestrateIncomplete
        expr: |
          time() - max by (sweep, out) (max_over_time(orchestrate_incident_timestamp_seconds{kind="incomplete"}[1h])) < 3600
          and
          max by (sweep, out) (max_over_time(orchestrate_incident_timestamp_seconds{kind="incomplete"}[1h]))
            >= max by (sweep, out) (max_over_time(orchestrate_heartbeat_timestamp_seconds[1h]))
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.sweep }} ended, and some attempts have no counted try."
          description: "`orchestrate results {{ $labels.out }}` gives the reasons."
          runbook: docs/runbook.md#orchestrateincomplete
