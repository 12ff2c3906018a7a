"""Refit the constants to data/runs.csv, and rewrite the figures that follow from them.

python scripts/refit.py             fit, then every table (about 15 minutes on two cores)
python scripts/refit.py --quick     fit, and record only the figures that the tests guard
"""

import argparse
import json
import random
import re
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import fmean

import msgspec
from accuracy_plot import scatter_svg
from fitting import Case, Fit

from steptime.cluster.files import FabricFiles
from steptime.planning.calibrate import fit_calibration
from steptime.planning.runs import Run, read_runs
from steptime.planning.score import MIN_SOURCE_RUNS, Accuracy, ScoredRun, accuracy, score_run
from steptime.simulation.constants import CONSTANTS_PATH, Constants, shipped_constants

ROOT = Path(__file__).parent.parent
DRAWS = 5


@cache
def all_runs() -> list[Run]:
    runs, findings = read_runs(ROOT / "data" / "runs.csv", FabricFiles())
    if findings:
        raise SystemExit(f"{findings[0].message} {findings[0].evidence}")
    return runs


def fitted_without(source: str | None) -> Constants:
    cases = [Case(run) for run in all_runs() if run.source != source]
    constants = Fit(cases, shipped_constants()).solve()
    print(f"fitted without {source}" if source else "fitted to every source", flush=True)
    return constants


def calibrated_error(runs: list[Run], constants: Constants, count: int) -> float | None:
    """Calibrate on random runs of one GPU and framework, and predict the others like them."""
    setups, errors, draw = defaultdict(list), [], random.Random(0)
    for run in runs:
        setups[run.setup].append(run)
    for members in (each for each in setups.values() if len(each) > 3):
        for _ in range(DRAWS):
            known = draw.sample(members, count)
            calibration, _ = fit_calibration(known, constants)
            others = (run for run in members if run not in known)
            errors += [abs(score_run(run, calibration, constants).error or 0) for run in others]
    return fmean(errors) if errors else None


def summary(runs: list[Run], scored: list[ScoredRun]) -> Accuracy:
    result = accuracy(runs, scored)
    assert result is not None
    return result


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def put(page: Path, name: str, text: str) -> None:
    """Replace what lies between <!-- name --> and <!-- end -->."""
    pattern = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda match: match[1] + text + match[2], page.read_text()))


def write_tables(fit: Accuracy, shipped: Constants, left_out: dict[str, Constants]) -> None:
    runs = [run for run in all_runs() if run.source in left_out]
    scored = [score_run(run, None, left_out[run.source]) for run in runs]
    unseen = summary(runs, scored)
    by_source = {group.name: group for group in unseen.by_source}
    held, calibrated = {}, {}
    for source, constants in left_out.items():
        mine = [run for run in runs if run.source == source]
        held[source] = summary(mine, [each for each in scored if each.source == source]).in_range
        trials = ((constants, 1), (constants, 3), (shipped, 3))
        calibrated[source] = [calibrated_error(mine, *trial) for trial in trials]
    one, three, seen = (fmean(each[i] or 0 for each in calibrated.values()) for i in range(3))

    top_pick = f"{fit.top_pick_loss:.1%} slower ({fit.top_pick_jobs} jobs)"
    memory = {group.name: f"{group.error:.1%} ({group.runs} runs)" for group in fit.memory}
    rows = [
        ["Step time, on the runs it was fitted to", f"{fit.error:.1%}"],
        ["Step time, each source left out of the fit", f"{unseen.error:.1%}"],
        ["The same, after calibrating on one run", f"{one:.1%}"],
        ["The same, after calibrating on three runs", f"{three:.1%}"],
        ["Calibrating on three runs, with the shipped constants", f"{seen:.1%}"],
        ["Left-out runs inside the range, averaged by source", f"{fmean(held.values()):.0%}"],
        ["Top pick against the measured best", top_pick],
        ["Peak allocated memory", memory["allocated"]],
        ["Reserved memory", memory["reserved"]],
        ["Memory as nvidia-smi shows it", memory["nvidia-smi"]],
        ["Runs predicted to fit, all of which ran", f"{fit.fits:.0%}"],
    ]  # fmt: skip
    page = ROOT / "docs" / "accuracy.md"
    put(page, "summary", markdown(["Measure", "Result"], rows))
    rows = []
    for group in fit.by_source:
        row = [group.name, str(group.runs), f"{group.error:.1%}", f"{group.bias:+.1%}"]
        if other := by_source.get(group.name):
            row += [f"{other.error:.1%}", f"{other.bias:+.1%}", f"{calibrated[group.name][1]:.1%}"]
        rows.append(row + [""] * (7 - len(row)))
    header = ["Source", "Runs", "Fitted", "Bias", "Left out", "Bias", "Calibrated on three"]
    put(page, "sources", markdown(header, rows))
    headline = (
        f"On {fit.runs} published runs, step time is {fit.error:.1%} off on average. On a source "
        f"left out of the fit it\nis {unseen.error:.1%} off, and {three:.1%} after calibrating on "
        f"three runs. Peak allocated memory is {memory['allocated'].split()[0]} off\non the one "
        "source that reports it.\n"
    )
    put(ROOT / "README.md", "headline", headline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="skip the left-out fits")
    runs, quick = all_runs(), parser.parse_args().quick
    names = [run.source for run in runs]
    sources = (
        [] if quick else [s for s in dict.fromkeys(names) if names.count(s) >= MIN_SOURCE_RUNS]
    )
    with ProcessPoolExecutor() as pool:
        constants, *others = pool.map(fitted_without, [None, *sources])
    CONSTANTS_PATH.write_bytes(msgspec.json.format(msgspec.json.encode(constants)) + b"\n")

    scored = [score_run(run, None, constants) for run in runs]
    fit = summary(runs, scored)
    recorded = {
        "error": round(fit.error, 4),
        "top_pick_loss": round(fit.top_pick_loss or 0, 4),
        "groups": {group.name: round(group.error, 4) for group in (*fit.by_source, *fit.memory)},
    }
    (ROOT / "data" / "accuracy.json").write_text(json.dumps(recorded, indent=2) + "\n")
    (ROOT / "docs" / "accuracy.svg").write_text(scatter_svg(scored))
    if not quick:
        write_tables(fit, constants, dict(zip(sources, others, strict=True)))
    print(f"step time is {fit.error:.1%} off")


if __name__ == "__main__":
    main()
