"""Prints the Grafana dashboard.

python monitoring/dashboard.py > helm/orchestrate/dashboards/orchestrate.json
"""

from __future__ import annotations

import re

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

Panel = stat.Panel | timeseries.Panel
Query = tuple[str, str]  # an expression and its legend

SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
DOLLARS = "currencyUSD"


def of(name: str, *matchers: str) -> str:
    chosen = ", ".join(('sweep=~"$sweep"', 'out=~"$out"', *matchers))
    return f"orchestrate_{name}{{{chosen}}}"


def per_sweep(expression: str, *labels: str) -> str:
    """One series for a sweep, though it resumed in another pod."""
    return f"max by ({', '.join(('sweep', 'out', *labels))}) ({expression})"


def last(series: str, *labels: str) -> str:
    """Of a value that only grows. It stays on show after the sweep has ended."""
    return per_sweep(f"last_over_time({series}[$__range])", *labels)


def by(label: str, name: str, *matchers: str) -> Query:
    return f"sum by ({label}) ({of(name, *matchers)})", f"{{{{{label}}}}}"


def rate(labels: str, name: str, *matchers: str, per_s: int = 60) -> Query:
    legend = re.sub(r"\w+", r"{{\g<0>}}", labels)
    return f"sum by ({labels}) (rate({of(name, *matchers)}[$__rate_interval])) * {per_s}", legend


def quantile(share: float, label: str, name: str, *matchers: str, window: str = "$__rate_interval") -> Query:
    buckets = f"sum by (le, {label}) (rate({of(f'{name}_bucket', *matchers)}[{window}]))"
    return f"histogram_quantile({share}, {buckets})", f"{{{{{label}}}}} p{share * 100:g}"


def _filled(panel: Panel, title: str, meaning: str, unit: str, queries: tuple[Query, ...]) -> None:
    panel.title(title).description(meaning).datasource(SOURCE).unit(unit).min(0)
    for name, (expression, legend) in zip("ABCDEF", queries, strict=False):
        query = prometheus.Dataquery().ref_id(name).datasource(SOURCE).expr(expression).legend_format(legend)
        panel.with_target(query.instant() if isinstance(panel, stat.Panel) else query.range())


def figure(title: str, meaning: str, *queries: Query, unit: str = "none", bad: str = "") -> stat.Panel:
    """`bad` is the colour from 1 on, where 0 is good."""
    panel = stat.Panel().span(3).height(5).no_value("–").graph_mode(styles.BigValueGraphMode.NONE)
    _filled(panel, title, meaning, unit, queries)
    steps = (
        [models.Threshold(None, "green"), models.Threshold(1, bad)]
        if bad
        else [models.Threshold(None, "text")]
    )
    unknown = models.DashboardSpecialValueMapOptions(
        models.SpecialValueMatch.NA_N, models.ValueMappingResult(text="unknown")
    )
    return (
        panel.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .color_mode(styles.BigValueColorMode.BACKGROUND if bad else styles.BigValueColorMode.VALUE)
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .mappings([models.SpecialValueMap(unknown)])
    )


def graph(title: str, meaning: str, *queries: Query, unit: str = "short", stacked: bool = False) -> Panel:
    panel = timeseries.Panel().span(8).height(8).fill_opacity(40 if stacked else 0)
    _filled(panel, title, meaning, unit, queries)
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    return (
        panel.legend(legend.placement(styles.LegendPlacement.BOTTOM))
        .tooltip(
            common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI).sort(styles.SortOrder.DESCENDING)
        )
        .stacking(
            common.StackingConfig().mode(styles.StackingMode.NORMAL if stacked else styles.StackingMode.NONE)
        )
    )


def state() -> stat.Panel:
    heard, ended = last(of("heartbeat_timestamp_seconds")), last(of("ended_timestamp_seconds"))
    overdue = per_sweep(f"time() - {of('progress_timestamp_seconds')} - {of('quiet_allowance_seconds')}")
    states = [  # the first that holds
        ("Ended", "blue", f"{ended} >= {heard}"),
        ("Silent", "red", f"time() - {heard} > 180"),
        ("Stalled", "orange", f"{overdue} > 1800"),
        ("Moving", "green", heard),
    ]
    expression = " or ".join(f"({holds}) * 0 + {number}" for number, (*_, holds) in enumerate(states))
    shown = {
        str(n): models.ValueMappingResult(text=text, color=color) for n, (text, color, _) in enumerate(states)
    }
    meaning = "Silent: its driver is not being heard. Stalled: as the alert of that name."
    panel = figure("Is it moving?", meaning, (expression, "{{sweep}}"))
    return panel.mappings([models.ValueMap(shown)]).color_mode(styles.BigValueColorMode.BACKGROUND)


def verdicts(name: str, verdict: str) -> Query:
    return "sum(" + last(of(name, f'verdict="{verdict}"')) + ")", verdict


def top_row() -> list[Panel]:
    counted = last(of("attempts", 'state="counted"'))
    planned = f"sum by (sweep, out, instance) (last_over_time({of('attempts')}[$__range]))"
    spend = last(of("spend_dollars_total"), "model", "purpose", "billing")
    budget = last(of("budget_dollars"))
    return [
        state(),
        figure(
            "Counted",
            "The share of planned attempts that have a counted try.",
            (f"{counted} / {per_sweep(planned)}", "{{sweep}}"),
            unit="percentunit",
        ),
        figure(
            "Since progress",
            "Since a call was answered or a try was finished, in sweeps that run.",
            (per_sweep(f"time() - {of('progress_timestamp_seconds')}"), "{{sweep}}"),
            unit="s",
        ),
        figure(
            "What is it costing?",
            "Spend so far, with earlier runs and running tries. Simulated dollars are not real.",
            (f"sum by (billing) ({spend})", "{{billing}}"),
            unit=DOLLARS,
        ).text_mode(styles.BigValueTextMode.VALUE_AND_NAME),
        figure(
            "Budget used",
            "Of sweeps that have a budget.",
            (f"sum by (sweep, out) ({spend}) / ({budget} < +Inf)", "{{sweep}}"),
            unit="percentunit",
        ),
        figure(
            "Is anything leaking?",
            "Tries in which the scan found a leak.",
            verdicts("scans_total", "leak"),
            bad="red",
        ),
        figure("Breaches", "Sandboxes that failed a probe.", verdicts("probes_total", "breached"), bad="red"),
        figure(
            "Unproved",
            "Probes that could not tell, and outputs that could not be read. Neither counts as clean.",
            (
                f"{verdicts('probes_total', 'unknown')[0]} + {verdicts('scans_total', 'incomplete')[0]}",
                "tries",
            ),
            bad="orange",
        ),
    ]


def tries_row() -> list[Panel]:
    ended = f"sum by (status, stop) ({of('tries_total')}) > 0", "{{status}}: {{stop}}"
    return [
        graph(
            "Attempts", "Uncounted: none will be counted in this run.", by("state", "attempts"), stacked=True
        ),
        graph("Ended tries", "By status and stop, with earlier runs.", ended, stacked=True),
        graph(
            "Tries made again", "In this run, by how the void try stopped.", by("cause", "try_retries_total")
        ),
        graph(
            "Agent time",
            "Of the tries that ended in the last half hour.",
            *(
                quantile(q, "phase", "phase_duration_seconds", 'phase="agent"', window="30m")
                for q in (0.5, 0.95)
            ),
            unit="s",
        ),
        graph(
            "Other phases",
            "Of the tries that ended in the last half hour. Open includes image builds and pod starts.",
            quantile(0.95, "phase", "phase_duration_seconds", 'phase!="agent"', window="30m"),
            unit="s",
        ),
        graph(
            "Probes and scans",
            "Tries by verdict.",
            (by("verdict", "probes_total")[0], "probes {{verdict}}"),
            (by("verdict", "scans_total")[0], "scan {{verdict}}"),
        ),
    ]


def cost_row() -> list[Panel]:
    return [
        graph(
            "Spend and budget",
            "Projected: at each model's mean cost so far. An unknown cost leaves a gap.",
            (f"sum by (sweep, out) ({of('spend_dollars_total')})", "{{sweep}} spent"),
            (per_sweep(of("projected_spend_dollars")), "{{sweep}} projected"),
            (f"{per_sweep(of('budget_dollars'))} < +Inf", "{{sweep}} budget"),
            unit=DOLLARS,
        ),
        graph(
            "Spend per hour",
            "By model entry.",
            rate("model, billing", "spend_dollars_total", per_s=3600),
            unit=DOLLARS,
            stacked=True,
        ),
        graph(
            "Spend by purpose",
            "Retries: calls that broke, and what a lost try had reserved.",
            by("purpose", "spend_dollars_total"),
            unit=DOLLARS,
            stacked=True,
        ),
    ]


def providers_row() -> list[Panel]:
    in_flight = rate("provider", "call_duration_seconds_sum", per_s=1)
    return [
        graph(
            "Requests per minute", "Refused: by the gateway itself.", rate("provider, outcome", "calls_total")
        ),
        graph(
            "Retries per minute",
            "Requests that found no capacity.",
            rate("provider, cause", "call_retries_total"),
        ),
        graph(
            "Latency",
            "Until an answer is whole.",
            *(quantile(q, "provider", "call_duration_seconds") for q in (0.5, 0.95)),
            unit="s",
        ),
        graph(
            "Tries on each provider",
            "The limit shrinks while a provider turns calls away.",
            by("provider", "provider_tries"),
            (by("provider", "provider_try_limit")[0], "{{provider}} limit"),
        ),
        graph("Calls in flight", "The mean, from the durations of answered calls.", in_flight),
        graph("Tokens per minute", "As providers report them.", rate("provider, kind", "tokens_total")),
    ]


def cluster_row() -> list[Panel]:
    return [
        graph(
            "Runners",
            "Lost: so far in this run.",
            (f"sum({of('runners')})", "live"),
            (f"sum({of('lost_runners_total')})", "lost"),
        ),
        graph(
            "Nodes",
            "Refused: lacks a key or a working sandbox, or has another version.",
            (f"max by (state) ({of('nodes')})", "{{state}}"),
            (f"sum({of('unplaced_tries')})", "tries without room"),
        ),
        graph("Store", "1 while it answers.", (per_sweep(of("store_up")), "{{sweep}}")),
    ]


def variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .current(models.VariableOption(selected=True, text="All", value="$__all"))
        .multi(True)
        .include_all(True)
        .all_value(".+")
    )


def build() -> models.Dashboard:
    board = (
        dashboard.Dashboard("orchestrate")
        .uid("orchestrate")
        .tags(["orchestrate"])
        .refresh("30s")
        .time("now-6h", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(variable("sweep", "orchestrate_sweep_info"))
        .with_variable(variable("out", 'orchestrate_sweep_info{sweep=~"$sweep"}'))
    )
    rows = {
        "": top_row,
        "Tries": tries_row,
        "Cost": cost_row,
        "Providers": providers_row,
        "Cluster": cluster_row,
    }
    for title, panels in rows.items():
        if title:
            board.with_row(dashboard.Row(title))
        for panel in panels():
            board.with_panel(panel)
    built = board.build()
    for number, each in enumerate(built.panels or [], 1):
        each.id_val = number
    return built


if __name__ == "__main__":
    print(JSONEncoder(sort_keys=True, indent=1).encode(build()))
