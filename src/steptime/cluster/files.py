"""Reading whatever `--fabric` points at, and saving cluster files."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from steptime.cluster.cluster import Calibration
from steptime.cluster.curves import Curve
from steptime.cluster.nccl_json import parse_report
from steptime.cluster.nccl_runs import curve_from_run, run_findings
from steptime.cluster.nccl_text import Run, parse_tables
from steptime.cluster.options import ClusterOptions
from steptime.core.errors import InputError, quoted
from steptime.core.files import MAX_NESTING, parse_json, read_text, too_deep, write_atomically
from steptime.core.findings import SCHEMA_VERSION, Finding
from steptime.core.options import checked, option_types
from steptime.core.units import MIB, parse_bandwidth, parse_latency, plural

MAX_LOG_BYTES = 256 * MIB
MAX_YAML_BYTES = 1 * MIB
MAX_FILES = 20_000
PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
_FILE_KEYS = {"schema_version", "curves", "calibration"}


@dataclass
class FabricFiles:
    """All that the files hold."""

    options: dict[str, Any] = field(default_factory=dict)
    curves: list[Curve] = field(default_factory=list)
    calibration: Calibration | None = None
    findings: list[Finding] = field(default_factory=list)
    cluster_files: int = 0
    skipped: list[str] = field(default_factory=list)


def as_paths(paths: Paths | None) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths or []


def read_fabric(paths: Paths | None) -> FabricFiles:
    """A file that is named must be usable. In a folder, one usable file is enough."""
    found = FabricFiles()
    for given in as_paths(paths):
        if not os.fspath(given):
            raise InputError("--fabric is empty. Give a file or a folder.")
        path = Path(os.path.expanduser(given))
        if not os.path.isdir(path):
            _read_file(path, found)
            continue
        files, problems = _files_in(path), []
        for file in files:
            try:
                _read_file(file, found)
            except InputError as error:
                problems.append(str(error))
        if len(problems) == len(files):
            detail = f"First problem: {problems[0]}" if problems else "Check the path."
            raise InputError(f"{path} holds no usable nccl-tests output or cluster file. {detail}")
        found.skipped += problems
    if found.skipped:
        more = f" ({len(found.skipped) - 3} more.)" if len(found.skipped) > 3 else ""
        found.findings.append(
            Finding(
                code="fabric_incomplete",
                severity="warning",
                message=f"{plural(len(found.skipped), 'input')} under --fabric could not be used.",
                evidence=" ".join(found.skipped[:3]) + more,
                fix="Mend them, or move them out of the way.",
            )
        )
    return found


def _files_in(folder: Path) -> list[Path]:
    entries = list(islice(folder.rglob("*"), MAX_FILES + 1))
    if len(entries) > MAX_FILES:
        raise InputError(f"{folder} holds more than {MAX_FILES:,} files. Give a smaller folder.")
    return sorted(
        entry
        for entry in entries
        if entry.is_file() and not any(p.startswith(".") for p in entry.relative_to(folder).parts)
    )


def _read_file(path: Path, found: FabricFiles) -> None:
    if path.suffix.lower() in (".yaml", ".yml"):
        _add_cluster_file(_parse_yaml(read_text(path, MAX_YAML_BYTES), path), path, found)
        return
    text = read_text(path, MAX_LOG_BYTES)
    if path.suffix.lower() != ".json" and not text.lstrip().startswith("{"):
        _add_runs(parse_tables(text), path, found)
        return
    document = parse_json(text, path)
    if isinstance(document, dict) and "results" in document:
        _add_runs([parse_report(document, path)], path, found)
    else:
        _add_cluster_file(document, path, found)


def _add_runs(runs: list[Run], path: Path, found: FabricFiles) -> None:
    if not runs:
        raise InputError(
            f"{path} holds no nccl-tests table. Give the output of a program such as "
            "all_reduce_perf, or a cluster file ending in .json or .yaml."
        )
    problems = []
    for run in runs:
        try:
            found.curves.append(curve_from_run(run, path))
            found.findings += run_findings(run, path)
        except InputError as error:
            problems.append(str(error))
    if len(problems) == len(runs):
        raise InputError(problems[0])
    found.skipped += dict.fromkeys(problems)


def _parse_yaml(text: str, path: Path) -> object:
    import yaml

    try:
        depth = 0
        for event in yaml.parse(text):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise too_deep(path)
            if isinstance(event, yaml.AliasEvent):
                raise InputError(f"{path} uses a YAML alias. Write the value out instead.")
        return yaml.safe_load(text)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise InputError(
            f"{path}{where}: not valid YAML. Write it as `key: value` lines."
        ) from None


def _add_cluster_file(document: object, path: Path, found: FabricFiles) -> None:
    values = {}
    if isinstance(document, dict):
        values = {str(key).strip().lower().replace("-", "_"): v for key, v in document.items()}
    if not values.keys() & (_FILE_KEYS | option_types(ClusterOptions).keys()):
        raise InputError(
            f"{path} is neither nccl-tests output nor a cluster file. A cluster file has keys "
            "such as gpu, gpus_per_node and busbw."
        )
    version = values.pop("schema_version", SCHEMA_VERSION)
    if str(version).removesuffix(".0") != str(SCHEMA_VERSION):
        raise InputError(
            f"{path} has schema_version {quoted(version)}, and this steptime reads "
            f"{SCHEMA_VERSION}. Upgrade steptime."
        )
    try:
        curves = msgspec.convert(values.pop("curves", None) or [], list[Curve], strict=False)
        calibration = msgspec.convert(
            values.pop("calibration", None), Calibration | None, strict=False
        )
        options = checked(values, ClusterOptions, label=str)
        if "busbw" in options:
            parse_bandwidth(options["busbw"], "busbw")
        if "latency" in options:
            parse_latency(options["latency"], "latency")
        if any(curve.nodes > curve.ranks for curve in curves):
            raise InputError("a curve has more nodes than ranks. Mend it.")
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}. Mend that value.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if calibration and found.calibration not in (None, calibration):
        raise InputError(f"{path} holds a second calibration. Give --fabric only one.")
    found.cluster_files += 1
    found.options |= options
    found.curves += curves
    found.calibration = calibration or found.calibration


def check_replaceable(path: Path) -> None:
    """Only a cluster file may be written over, since what it holds is kept."""
    found = FabricFiles()
    with suppress(InputError):
        _read_file(path, found)
    if not found.cluster_files:
        raise InputError(f"{path} exists and is not a cluster file. Choose another path.")


def save_cluster_file(
    path: Path, options: dict[str, Any], curves: Sequence[Curve], calibration: Calibration | None
) -> None:
    document = {
        "schema_version": SCHEMA_VERSION,
        **options,
        "calibration": calibration,
        "curves": list(dict.fromkeys(curves)),
    }
    if path.suffix.lower() in (".yaml", ".yml"):
        old = read_text(path, MAX_YAML_BYTES) if path.exists() else ""
        # The file is written anew, so its comments are kept at the top, each with its line.
        comments = [line.strip() for line in old.splitlines() if re.search(r"(^|\s)#", line)]
        kept = "".join(f"{'' if line[0] == '#' else '# '}{line}\n" for line in comments)
        data = kept.encode() + msgspec.yaml.encode(document)
    else:
        data = msgspec.json.format(msgspec.json.encode(document)) + b"\n"
    write_atomically(path, data)
