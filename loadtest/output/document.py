"""The results as JSON. Every time is in seconds."""

import json
from dataclasses import asdict
from typing import Any

from loadtest.results import Results, Series, Stage


def to_json(results: Results) -> str:
    document = {
        "started": results.started.isoformat(timespec="seconds"),
        "passed": not results.failures and not results.interrupted,
        "interrupted": results.interrupted,
        "failures": results.failures,
        "series": [_series(series) for series in results.series],
    }
    return json.dumps(document, indent=2) + "\n"


def _series(series: Series) -> dict[str, Any]:
    return {
        "targets": series.targets,
        "model": series.model,
        "kind": series.kind,
        "task": series.task,
        "replicas": [asdict(replica) for replica in series.replicas],
        "stream_interval": series.stream_interval,
        "workload": series.workload,
        "notes": series.notes,
        "highest_rate": series.best.load.rate if series.best else None,
        "stages": [_stage(stage) for stage in series.stages],
    }


def _stage(stage: Stage) -> dict[str, Any]:
    server = None
    if activity := stage.activity:
        server = {
            "mean_batch_size": activity.mean_batch_size,
            "batch_sizes": activity.batch_sizes,
            "recompiles": activity.count("recompile"),
            "onednn_misses": activity.count("miss"),
            "events": [
                asdict(mark) | {"time": mark.time - stage.recording.started}
                for mark in activity.marks
            ],
        }
    return {
        **asdict(stage.load),
        **asdict(stage.summary),
        "falls_behind": stage.falls_behind,
        "breaches": stage.breaches,
        "server": server,
    }
