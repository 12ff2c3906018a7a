"""`score` and `calibrate`: predictions beside measured runs."""

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from steptime.cluster.cluster import Calibration
from steptime.cluster.files import (
    FabricFiles,
    PathLike,
    Paths,
    as_paths,
    check_replaceable,
    read_fabric,
    save_cluster_file,
)
from steptime.core.errors import InputError
from steptime.core.findings import Finding, Result, worst_first
from steptime.core.units import listing, plural
from steptime.planning.calibrate import OUTLIER, fit_calibration
from steptime.planning.runs import Run, read_runs
from steptime.planning.score import Accuracy, ScoredRun, accuracy, score_run

_SUSPECT_BEFORE, _SUSPECT_AFTER = 0.4, 0.12


class Score(Result, frozen=True, kw_only=True):
    runs: list[ScoredRun]
    accuracy: Accuracy | None
    """None where no run has a measured step time."""
    calibrations: list[Calibration]


class Calibrated(Result, frozen=True, kw_only=True):
    calibration: Calibration
    error_before: float
    error_after: float
    """On the runs that it was fitted to, so other layouts will be further off."""
    path: str | None


def score(
    runs: PathLike,
    *,
    calibrate_on: PathLike | None = None,
    fabric: Paths | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Score:
    """Predict each row of a table of runs, and compare with the rows that were measured."""
    files = read_fabric(fabric)
    rows, findings = read_runs(Path(runs), files)
    fitted: dict[tuple[str, str], Calibration] = {}
    if calibrate_on is not None:
        fitted, _, problems = _calibrations(Path(calibrate_on), files)
        findings += [each for each in problems if each not in findings]
    by_gpu = {gpu: calibration for (gpu, _), calibration in fitted.items()}

    scored = []
    for done, row in enumerate(rows):
        scored.append(score_run(row, fitted.get(_setup(row)) or by_gpu.get(row.cluster.gpu.name)))
        if progress:
            progress(done + 1, len(rows))
    if fitted and (others := {row.cluster.gpu.name for row in rows} - by_gpu.keys()):
        findings.append(
            Finding(
                code="not_calibrated",
                severity="warning",
                message=f"Rows on {listing(sorted(others), 'and')} are not calibrated.",
                evidence=f"{calibrate_on} has runs only on {listing(sorted(by_gpu), 'and')}.",
                fix="Add a measured run for each kind of GPU.",
            )
        )
    return Score(
        findings=worst_first([*findings, *files.findings]),
        runs=scored,
        accuracy=accuracy(rows, scored),
        calibrations=list(fitted.values()),
    )


def calibrate(
    runs: PathLike, *, fabric: Paths | None = None, out: PathLike | None = None
) -> Calibrated:
    """Fit to measured runs of one cluster. `out` is a cluster file, which keeps what it holds."""
    paths = list(as_paths(fabric))
    if out is not None and os.path.exists(out):
        check_replaceable(Path(out))
        paths = [out, *(p for p in paths if os.path.realpath(p) != os.path.realpath(out))]
    files = read_fabric(paths)
    fitted, used, findings = _calibrations(Path(runs), files)
    if len(fitted) > 1:
        setups = listing((f"{framework} on {gpu}" for gpu, framework in fitted), "and")
        raise InputError(f"{runs} mixes {setups}. Calibrate one GPU and framework at a time.")
    (calibration,) = fitted.values()
    if out is not None:
        save_cluster_file(
            Path(out), files.options | used[0].cluster_options, files.curves, calibration
        )

    def error(applied: Calibration | None) -> float:
        bare = (replace(run, cluster=replace(run.cluster, calibration=applied)) for run in used)
        return fmean(abs(score_run(run).error or 0.0) for run in bare)

    before, after = error(None), error(calibration)
    if before > _SUSPECT_BEFORE or after > _SUSPECT_AFTER:
        findings.append(
            Finding(
                code="poor_calibration",
                severity="warning",
                message="These runs are far from what the model can explain.",
                evidence=f"They are {before:.0%} off before calibration and {after:.0%} after.",
                fix="Check that step_time_s covers a whole optimizer step, and that the columns "
                "give every setting: precision, compile, fused kernels and overlap.",
            )
        )
    return Calibrated(
        findings=worst_first([*findings, *files.findings]),
        calibration=calibration,
        error_before=before,
        error_after=after,
        path=None if out is None else os.fspath(out),
    )


def _setup(run: Run) -> tuple[str, str]:
    return run.cluster.gpu.name, run.training.framework.name


def _calibrations(
    path: Path, files: FabricFiles
) -> tuple[dict[tuple[str, str], Calibration], list[Run], list[Finding]]:
    """One for each GPU and framework in the table, and the runs that they rest on."""
    rows, findings = read_runs(path, files)
    setups = defaultdict(list)
    for row in rows:
        if row.step_time_s:
            setups[_setup(row)].append(row)
    if not setups:
        raise InputError(f"{path} has no step_time_s to calibrate on. Add measured times.")
    fitted, used, outliers = {}, [], []
    for setup, members in setups.items():
        calibration, odd = fit_calibration(members)
        outliers += odd
        used += [run for run in members if run not in odd]
        if calibration:
            fitted[setup] = calibration
    if outliers:
        findings.append(
            Finding(
                code="calibration_outlier",
                severity="warning",
                message=f"{plural(len(outliers), 'run')} left out of the calibration, being "
                f"more than {OUTLIER:g} times off.",
                evidence=f"{path}, line {listing([run.line for run in outliers[:10]], 'and')}.",
                fix="Check that step_time_s is in seconds and that global_batch counts sequences.",
            )
        )
    if not fitted:
        raise InputError(
            f"Every run in {path} is more than {OUTLIER:g} times off its prediction. Check that "
            "step_time_s is in seconds and that global_batch counts sequences."
        )
    return fitted, used, findings
