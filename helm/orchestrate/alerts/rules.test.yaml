# promtool test rules rules.test.yaml
#
# Time starts at 0, with a sample each minute, so `0+60x9` is a timestamp that keeps up with the clock.
# An incident's timestamp is 0 until there is one, which only a later time can tell from an incident, so
# those tests begin after two hours: `_x120` is that gap.
rule_files: [rules.yaml]
evaluation_interval: 1m

tests:
  - name: the first leak fires, also after the sweep has ended, and only for that sweep
    interval: 1m
    input_series:
      - {series: 'orchestrate_incident_timestamp_seconds{sweep="a",out="s3://b/a",kind="leak"}', values: _x120 0x9 7790 stale}
      - {series: 'orchestrate_incident_timestamp_seconds{sweep="a",out="s3://b/a",kind="breach"}', values: _x120 0x10 stale}
      - {series: 'orchestrate_incident_timestamp_seconds{sweep="a",out="s3://b/other",kind="leak"}', values: _x120 0x99}
    alert_rule_test:
      - {eval_time: 129m, alertname: OrchestrateLeak}
      - eval_time: 130m
        alertname: OrchestrateLeak
        exp_alerts: &leak
          - exp_labels: {sweep: a, out: "s3://b/a", severity: critical}
            exp_annotations:
              summary: The scan found a leak in a.
              description: The try is quarantined. `orchestrate status s3://b/a` names it.
              runbook: docs/runbook.md#orchestrateleak
      - {eval_time: 185m, alertname: OrchestrateLeak, exp_alerts: *leak}
      - {eval_time: 191m, alertname: OrchestrateLeak}
      - {eval_time: 130m, alertname: OrchestrateBreach}

  - name: a breach from before the first scrape fires, and not again when the sweep resumes in another pod
    interval: 1m
    input_series:
      - {series: 'orchestrate_incident_timestamp_seconds{sweep="a",out="o",instance="1",kind="breach"}', values: _x120 7190x9 stale}
      - {series: 'orchestrate_incident_timestamp_seconds{sweep="a",out="o",instance="2",kind="breach"}', values: _x200 7190x9}
    alert_rule_test:
      - eval_time: 120m
        alertname: OrchestrateBreach
        exp_alerts:
          - exp_labels: {sweep: a, out: o, severity: critical}
            exp_annotations:
              summary: A sandbox of a failed an isolation probe.
              description: Its agent was not started. `orchestrate status o` names the try.
              runbook: docs/runbook.md#orchestratebreach
      - {eval_time: 201m, alertname: OrchestrateBreach}

  - name: a silent attempt of 150 minutes is no stall until it is overdue, unlike a sweep with no agent at work
    interval: 1m
    input_series:
      - {series: 'orchestrate_progress_timestamp_seconds{sweep="long",out="o"}', values: 0x200}
      - {series: 'orchestrate_quiet_allowance_seconds{sweep="long",out="o"}', values: 9000x200}
      - {series: 'orchestrate_ended_timestamp_seconds{sweep="long",out="o"}', values: 0x200}
      - {series: 'orchestrate_progress_timestamp_seconds{sweep="idle",out="p"}', values: 0x59 3600+60x140}
      - {series: 'orchestrate_quiet_allowance_seconds{sweep="idle",out="p"}', values: 0x200}
      - {series: 'orchestrate_ended_timestamp_seconds{sweep="idle",out="p"}', values: 0x200}
      - {series: 'orchestrate_progress_timestamp_seconds{sweep="ended",out="q"}', values: 0x200}
      - {series: 'orchestrate_quiet_allowance_seconds{sweep="ended",out="q"}', values: 0x200}
      - {series: 'orchestrate_ended_timestamp_seconds{sweep="ended",out="q"}', values: 1x200}
    alert_rule_test:
      - {eval_time: 30m, alertname: OrchestrateStalled}
      - eval_time: 35m
        alertname: OrchestrateStalled
        exp_alerts:
          - exp_labels: {sweep: idle, out: p, severity: warning}
            exp_annotations:
              summary: idle has stalled.
              description: &stalled No call was answered and no try was finished for 30 minutes more than any running agent may take.
              runbook: docs/runbook.md#orchestratestalled
      - {eval_time: 175m, alertname: OrchestrateStalled}
      - eval_time: 185m
        alertname: OrchestrateStalled
        exp_alerts:
          - exp_labels: {sweep: long, out: o, severity: warning}
            exp_annotations:
              summary: long has stalled.
              description: *stalled
              runbook: docs/runbook.md#orchestratestalled

  - name: a killed driver is gone until it resumes, and one that came to its end never is
    interval: 1m
    input_series:
      - {series: 'orchestrate_heartbeat_timestamp_seconds{sweep="a",out="o",instance="1"}', values: 0+60x10 stale}
      - {series: 'orchestrate_ended_timestamp_seconds{sweep="a",out="o",instance="1"}', values: 0x10 stale}
      - {series: 'orchestrate_heartbeat_timestamp_seconds{sweep="a",out="o",instance="2"}', values: _x30 1800+60x10 stale}
      - {series: 'orchestrate_ended_timestamp_seconds{sweep="a",out="o",instance="2"}', values: _x30 0x9 2401 stale}
    alert_rule_test:
      - {eval_time: 19m, alertname: OrchestrateDriverGone}
      - eval_time: 22m
        alertname: OrchestrateDriverGone
        exp_alerts:
          - exp_labels: {sweep: a, out: o, severity: warning}
            exp_annotations:
              summary: a stopped before its end, and has not resumed.
              description: Its driver has not been heard from for 10 minutes.
              runbook: docs/runbook.md#orchestratedrivergone
      - {eval_time: 31m, alertname: OrchestrateDriverGone}
      - {eval_time: 60m, alertname: OrchestrateDriverGone}
      - {eval_time: 160m, alertname: OrchestrateDriverGone}

  - name: the budget burns when the projection exceeds it, or little is left, while attempts wait
    interval: 1m
    input_series:
      - {series: 'orchestrate_budget_dollars{sweep="over",out="o"}', values: 100x40}
      - {series: 'orchestrate_spend_dollars_total{sweep="over",out="o",model="A"}', values: 5x9 20x30}
      - {series: 'orchestrate_spend_dollars_total{sweep="over",out="o",model="B"}', values: 5x9 20x30}
      - {series: 'orchestrate_projected_spend_dollars{sweep="over",out="o"}', values: 150x40}
      - {series: 'orchestrate_attempts{sweep="over",out="o",state="waiting"}', values: 9x19 0x20}
      - {series: 'orchestrate_budget_dollars{sweep="tight",out="p"}', values: 100x40}
      - {series: 'orchestrate_spend_dollars_total{sweep="tight",out="p",model="A"}', values: 80x19 95x20}
      - {series: 'orchestrate_projected_spend_dollars{sweep="tight",out="p"}', values: 99x40}
      - {series: 'orchestrate_attempts{sweep="tight",out="p",state="waiting"}', values: 9x40}
      - {series: 'orchestrate_budget_dollars{sweep="none",out="q"}', values: +Inf +Inf +Inf +Inf +Inf +Inf +Inf +Inf +Inf +Inf}
      - {series: 'orchestrate_spend_dollars_total{sweep="none",out="q",model="A"}', values: 9000x40}
      - {series: 'orchestrate_projected_spend_dollars{sweep="none",out="q"}', values: 90000x40}
      - {series: 'orchestrate_attempts{sweep="none",out="q",state="waiting"}', values: 9x40}
    alert_rule_test:
      - {eval_time: 9m, alertname: OrchestrateBudgetBurn}
      - eval_time: 16m
        alertname: OrchestrateBudgetBurn
        exp_alerts:
          - exp_labels: {sweep: over, out: o, severity: warning}
            exp_annotations:
              summary: over is likely to use up its budget before its end.
              description: It has spent 40% of it.
              runbook: docs/runbook.md#orchestratebudgetburn
      - eval_time: 26m
        alertname: OrchestrateBudgetBurn
        exp_alerts:
          - exp_labels: {sweep: tight, out: p, severity: warning}
            exp_annotations:
              summary: tight is likely to use up its budget before its end.
              description: It has spent 95% of it.
              runbook: docs/runbook.md#orchestratebudgetburn

  - name: a provider that answers nothing is out, and neither a throttled nor an idle one is
    interval: 1m
    input_series:
      - {series: 'orchestrate_calls_total{sweep="a",out="o",provider="down",outcome="answered"}', values: 0+10x10 100x19 110+10x9}
      - {series: 'orchestrate_calls_total{sweep="a",out="o",provider="down",outcome="unavailable"}', values: 0x10 4+4x19 80x9}
      - {series: 'orchestrate_calls_total{sweep="a",out="o",provider="throttled",outcome="answered"}', values: 0+10x40}
      - {series: 'orchestrate_calls_total{sweep="a",out="o",provider="throttled",outcome="unavailable"}', values: 0+20x40}
      - {series: 'orchestrate_calls_total{sweep="a",out="o",provider="idle",outcome="answered"}', values: 0x40}
      - {series: 'orchestrate_calls_total{sweep="a",out="o",provider="idle",outcome="unavailable"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 16m, alertname: OrchestrateProviderOutage}
      - eval_time: 22m
        alertname: OrchestrateProviderOutage
        exp_alerts:
          - exp_labels: {sweep: a, out: o, provider: down, severity: warning}
            exp_annotations:
              summary: Provider down is not answering a.
              description: 100% of its requests fail. Tries wait, and are void if it lasts.
              runbook: docs/runbook.md#orchestrateprovideroutage
      - {eval_time: 33m, alertname: OrchestrateProviderOutage}

  - name: a lost runner fires for a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'orchestrate_incident_timestamp_seconds{sweep="a",out="o",kind="lost_runner"}', values: _x120 0x9 7790x30}
    alert_rule_test:
      - {eval_time: 129m, alertname: OrchestrateRunnerLost}
      - eval_time: 130m
        alertname: OrchestrateRunnerLost
        exp_alerts:
          - exp_labels: {sweep: a, out: o, severity: warning}
            exp_annotations:
              summary: a lost a runner.
              description: Its tries are void, and are made again.
              runbook: docs/runbook.md#orchestraterunnerlost
      - {eval_time: 146m, alertname: OrchestrateRunnerLost}

  - name: a store that is down for a moment does not fire
    interval: 1m
    input_series:
      - {series: 'orchestrate_store_up{sweep="a",out="o"}', values: 1 0 1 1 0x5}
    alert_rule_test:
      - {eval_time: 1m, alertname: OrchestrateStoreDown}
      - eval_time: 7m
        alertname: OrchestrateStoreDown
        exp_alerts:
          - exp_labels: {sweep: a, out: o, severity: warning}
            exp_annotations:
              summary: a cannot write to o.
              description: Its tries are paused. After 10 minutes the sweep exits.
              runbook: docs/runbook.md#orchestratestoredown

  - name: a sweep that ended incomplete fires until it is run again
    interval: 1m
    input_series:
      - {series: 'orchestrate_incident_timestamp_seconds{sweep="a",out="o",kind="incomplete"}', values: _x120 0x9 7791 stale _x18 0x9}
      - {series: 'orchestrate_heartbeat_timestamp_seconds{sweep="a",out="o"}', values: _x120 7200+60x9 7790 stale _x18 9000+60x9}
    alert_rule_test:
      - {eval_time: 129m, alertname: OrchestrateIncomplete}
      - eval_time: 145m
        alertname: OrchestrateIncomplete
        exp_alerts:
          - exp_labels: {sweep: a, out: o, severity: info}
            exp_annotations:
              summary: a ended, and some attempts have no counted try.
              description: "`orchestrate results o` gives the reasons."
              runbook: docs/runbook.md#orchestrateincomplete
      - {eval_time: 151m, alertname: OrchestrateIncomplete}
