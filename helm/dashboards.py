"""Builds the chart's Grafana dashboards. scripts/generate runs it."""

import sys
from pathlib import Path
from typing import TypeVar

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = TypeVar("Panel", bargauge.Panel, stat.Panel, table.Panel, timeseries.Panel)

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
ALL_JOBS = '{namespace=~"$namespace"}'
ONE_JOB = '{namespace="$namespace", training_job="$job"}'
BY_JOB = "by (namespace, training_job)"
JOB_NAME = "{{namespace}}/{{training_job}}"
RANK = "rank {{rank}}"


def make_rate(metric: str, selector: str = ONE_JOB) -> str:
    return f"rate({metric}{selector}[$__rate_interval])"


def make_query(expression: str, legend: str = "") -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression).legend_format(legend)


def configure_panel(panel: Panel, title: str, width: int, *queries: prometheus.Dataquery) -> Panel:
    targets = [query.ref_id(chr(ord("A") + index)) for index, query in enumerate(queries)]
    return panel.title(title).datasource(SOURCE).span(width).height(8).targets(list(targets))


def make_time_series(title: str, unit: str, *queries: prometheus.Dataquery) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True)
    return configure_panel(timeseries.Panel(), title, 12, *queries).unit(unit).min(0).legend(legend)


def make_stat(title: str, unit: str, expression: str, legend: str = "") -> stat.Panel:
    panel = configure_panel(stat.Panel(), title, 4, make_query(expression, legend).instant())
    panel = panel.unit(unit).height(4).color_mode(options.BigValueColorMode.NONE)
    return panel.text_mode(options.BigValueTextMode.NAME) if legend else panel


def make_bar_gauge(title: str, expression: str, legend: str) -> bargauge.Panel:
    panel = configure_panel(bargauge.Panel(), title, 12, make_query(expression, legend).instant())
    return panel.unit("percentunit").min(0).max(1).orientation(options.VizOrientation.HORIZONTAL)


def make_variable(name: str, values: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).datasource(SOURCE).query(f"label_values({values})")
    return variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def make_dashboard(title: str, uid: str) -> dashboard.Dashboard:
    source = dashboard.DatasourceVariable("datasource").type("prometheus")
    board = dashboard.Dashboard(f"Lockstep: {title}").uid(uid).tags(["lockstep"])
    return board.refresh("10s").time("now-30m", "now").with_variable(source)


def make_progress_ratio(selector: str) -> str:
    steps = f"max {BY_JOB} (lockstep_job_step{selector})"
    return f"{steps} / max {BY_JOB} (lockstep_job_last_step{selector} > 0)"


def make_overview_dashboard() -> dashboard.Dashboard:
    def make_per_job_panel(title: str, unit: str, expression: str) -> timeseries.Panel:
        return make_time_series(title, unit, make_query(f"max {BY_JOB} ({expression})", JOB_NAME))

    phases = make_query(
        f"group by (namespace, training_job, phase, reason) (lockstep_job_info{ALL_JOBS})"
    )
    link = (
        dashboard.DashboardLink("Open the job")
        .type(model.DashboardLinkType.LINK)
        .url(
            "/d/lockstep-job?var-namespace=${__data.fields.namespace}"
            "&var-job=${__data.fields.training_job}"
        )
    )
    hide_value_columns = model.DataTransformerConfig(
        id_val="organize", options={"excludeByName": {"Time": True, "Value": True}}
    )
    return (
        make_dashboard("Jobs", "lockstep-jobs")
        .with_variable(
            make_variable("namespace", "lockstep_job_info, namespace").multi(True).include_all(True)
        )
        .with_panel(
            configure_panel(
                table.Panel(), "Phase", 12, phases.instant().format(PromQueryFormat.TABLE)
            )
            .with_transformation(hide_value_columns)
            .override_by_name(
                "training_job", [model.DynamicConfigValue(id_val="links", value=[link.build()])]
            )
        )
        .with_panel(make_bar_gauge("Progress", make_progress_ratio(ALL_JOBS), JOB_NAME))
        .with_panel(
            make_per_job_panel(
                "Samples per second", "short", f"lockstep_job_samples_per_second{ALL_JOBS}"
            )
        )
        .with_panel(make_per_job_panel("Workers", "short", f"lockstep_job_workers{ALL_JOBS}"))
        .with_panel(
            make_per_job_panel("Crashed pods", "short", f"lockstep_job_restarts_total{ALL_JOBS}")
        )
        .with_panel(
            make_per_job_panel(
                "Recoveries in the last 10 minutes",
                "short",
                f"increase(lockstep_recoveries_total{ALL_JOBS}[10m])",
            )
        )
    )


def make_job_dashboard() -> dashboard.Dashboard:
    def make_job_metric(metric: str) -> str:
        return f"max(lockstep_job_{metric}{ONE_JOB})"

    def make_phase_fraction(phases: str, grouping: str) -> str:
        seconds = "lockstep_step_phase_seconds_total"
        part = make_rate(seconds, ONE_JOB.replace("}", f', phase=~"{phases}"}}'))
        return f"sum by ({grouping}) ({part}) / sum by ({grouping}) ({make_rate(seconds)})"

    def make_latency_query(quantile: float) -> prometheus.Dataquery:
        buckets = f"sum by (le) ({make_rate('lockstep_collective_duration_seconds_bucket')})"
        return make_query(f"histogram_quantile({quantile}, {buckets})", f"{quantile:.0%}")

    def make_per_rank_query(metric: str) -> prometheus.Dataquery:
        return make_query(f"sum by (rank) ({make_rate(metric)})", RANK)

    # Keep only current ranks: after a pod's rank changes, its old series stays in the rate window.
    busy_fraction = make_phase_fraction("data|compute|update", "rank, pod")
    busy = f"{busy_fraction} and on (rank, pod) lockstep_workers{ONE_JOB}"
    no_straggler = model.ValueMap(options={"-1": model.ValueMappingResult(text="none")})
    board = (
        make_dashboard("One job", "lockstep-job")
        .with_variable(make_variable("namespace", "lockstep_job_info, namespace"))
        .with_variable(
            make_variable("job", 'lockstep_job_info{namespace="$namespace"}, training_job')
        )
        .with_panel(
            make_stat("Phase", "none", f"lockstep_job_info{ONE_JOB}", "{{phase}}: {{reason}}")
        )
        .with_panel(make_stat("Progress", "percentunit", make_progress_ratio(ONE_JOB)))
        .with_panel(make_stat("Samples per second", "short", make_job_metric("samples_per_second")))
        .with_panel(
            make_stat("Straggler rank", "none", make_job_metric("straggler_rank")).mappings(
                [no_straggler]
            )
        )
        .with_panel(make_stat("Crashed pods", "none", make_job_metric("restarts_total")))
        .with_panel(make_stat("Compression", "none", f"avg(lockstep_compression_ratio{ONE_JOB})"))
        .with_panel(
            make_bar_gauge(
                "Utilization: the longest bar is the slowest worker",
                f"sort_desc({busy})",
                RANK + ", {{pod}}",
            )
        )
        .with_panel(make_time_series("Loss", "none", make_query(make_job_metric("loss"), "loss")))
    )
    for phase in ("data", "compute", "wait", "update"):
        split = make_time_series(
            f"Fraction of time: {phase}",
            "percentunit",
            make_query(make_phase_fraction(phase, "rank"), RANK),
        )
        board.with_panel(split.span(6).max(1))
    return (
        board.with_panel(
            make_time_series(
                "Workers",
                "none",
                make_query(make_job_metric("workers"), "active workers"),
                make_query(make_job_metric("wanted_pods"), "desired pods"),
            ).line_interpolation(options.LineInterpolation.STEP_AFTER)
        )
        .with_panel(
            make_time_series(
                "Samples per second", "short", make_per_rank_query("lockstep_samples_total")
            )
        )
        .with_panel(
            make_time_series(
                "Collective latency", "s", make_latency_query(0.5), make_latency_query(0.99)
            )
        )
        .with_panel(
            make_time_series(
                "Bytes sent", "Bps", make_per_rank_query("lockstep_collective_bytes_total")
            )
        )
    )


def main(directory: Path) -> None:
    for board in (make_overview_dashboard().build(), make_job_dashboard().build()):
        text = JSONEncoder(sort_keys=True, indent=1).encode(board)
        (directory / f"{board.uid}.json").write_text(text + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
