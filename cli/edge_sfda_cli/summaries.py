"""What each command says at its end: to a script, and to a person."""

from __future__ import annotations

import shlex
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_sfda_cli.options import DEFAULT_RUNS

if TYPE_CHECKING:
    from edge_sfda import Run
    from edge_sfda.device.doctor import Diagnosis
    from edge_sfda.evaluation.scoring import Scores
    from edge_sfda.runs.serving import Switch
    from edge_sfda_cli.demo import Demo
    from edge_sfda_export.exporting import Export
    from edge_sfda_export.inference import Predictions
    from edge_sfda_export.latency import Latency


@dataclass(frozen=True)
class Report:
    data: dict[str, object]
    text: str
    exit_code: int = 0


def of_run(run: Run) -> Report:
    record = run.record
    memory = f"{record.peak_memory_bytes / 1e9:.2f} GB"
    if record.peak_cuda_bytes:
        memory += f" and {record.peak_cuda_bytes / 1e9:.2f} GB on the GPU"
    lines = [
        f"Verdict: {record.verdict}",
        *(f"  {reason}" for reason in record.reasons),
        *map(_condition, record.conditions),
        f"Trained on {record.images_trained} images from {record.frames_used} of {record.frames} frames in "
        f"{timedelta(seconds=round(record.seconds))}. Peak memory: {memory}. "
        f"Written: {record.bytes_written / 1e6:.0f} MB.",
        *_skipped(record.skipped_files),
        f"Model:  {run.model}",
        f"Report: {run.report}",
        f"Next:   {_command('export', run.folder.parent)}",
    ]
    return Report({"run": run.folder, "model": run.model, "report": run.report, **asdict(record)}, "\n".join(lines))


def _condition(condition: dict[str, Any]) -> str:
    boxes = [
        f"{name} {counts['before']:.2f} to {counts['after']:.2f}"
        for name, counts in condition["boxes_per_frame"].items()
        if any(counts.values())
    ]
    known = ", remembered" if condition["remembered"] else ""
    heading = f'Condition "{condition["name"]}" ({condition["frames"]} frames{known}): {condition["verdict"]}.'
    return f"{heading} Boxes per frame: {', '.join(boxes) or 'none'}."


def of_export(done: Export) -> Report:
    size = f"{done.frame_width}×{done.frame_height}"
    proposals = f", with {done.proposals} proposals" if done.proposals else ""
    lines = [f"Exported {done.run or 'the model'} for {size} frames{proposals}."]
    lines += [
        f"  {file.path} ({file.precision}): parity {file.parity.status}; {file.parity.detail}" for file in done.files
    ]
    if done.triton_repository:
        lines.append(f"Serve: {shlex.join(['tritonserver', '--model-repository', str(done.triton_repository)])}")
    if done.run and done.files[0].path.parent == done.run:
        lines.append(f"Next:  {_command('bench', done.run.parent)}")
    return Report(asdict(done), "\n".join(lines))


def of_latencies(rows: list[Latency]) -> Report:
    columns = {
        "Model": [row.model for row in rows],
        "Runs on": [row.provider for row in rows],
        "Frame": [f"{row.frame_width}×{row.frame_height}" for row in rows],
        "Threads": [str(row.threads) for row in rows],
        "Median ms": [f"{row.median_ms:.1f}" for row in rows],
        "p95": [f"{row.p95_ms:.1f}" for row in rows],
        "p99": [f"{row.p99_ms:.1f}" for row in rows],
        "Frames/s": [f"{row.fps:.1f}" for row in rows],
        "Speed-up": [f"{row.speed_up:.2f}×" if row.speed_up else "" for row in rows],
        "Peak MB": [f"{row.peak_memory_bytes / 1e6:.0f}" for row in rows],
        "GPU MB": [f"{row.gpu_memory_bytes / 1e6:.0f}" if row.gpu_memory_bytes else "" for row in rows],
        "Load s": [f"{row.load_seconds:.1f}" for row in rows],
        "Mode": [row.power_mode or "" for row in rows],
        "°C": [f"{row.celsius:.0f}" if row.celsius else "" for row in rows],
        "Watts": [f"{row.watts:.1f}" if row.watts else "" for row in rows],
    }
    table = zip(*([title, *cells] for title, cells in columns.items() if any(cells)), strict=True)
    return Report({"results": [asdict(row) for row in rows]}, _table(list(map(list, table)), text_columns=3))


def of_scores(scores: Scores) -> Report:
    rows = [["Class", "AP50"], *([name, f"{value:.1f}"] for name, value in scores.AP50_per_class.items())]
    total = f"mAP50 {scores.mAP50:.1f} and mAP50:95 {scores.mAP50_95:.1f}, on {scores.images} frames."
    return Report(asdict(scores), f"{_table(rows, text_columns=1)}\n{total}")


def of_predictions(done: Predictions) -> Report:
    lines = [
        f"{done.detections} detections in {done.images} frames.",
        *_skipped(done.skipped_files),
        f"Pictures:   {done.out}",
        f"Detections: {done.detections_file}",
    ]
    return Report(asdict(done), "\n".join(lines))


def of_switch(switch: Switch) -> Report:
    lines = [switch.reason]
    if switch.changed and switch.previous:
        lines.append(f"`{_command('rollback', switch.current.parent)}` would go back to {switch.previous}.")
    if switch.pinned:
        lines.append(f"`{_command('promote', switch.current.parent)} --unpin` lets newer runs in again.")
    if switch.pruned:
        lines.append(f"Removed old runs: {', '.join(run.name for run in switch.pruned)}.")
    return Report(asdict(switch), "\n".join(lines))


def of_diagnosis(diagnosis: Diagnosis) -> Report:
    lines, data = [], asdict(diagnosis)
    for check in diagnosis.checks:
        lines.append(f"{check.status:8}{check.name:13}{check.found}")
        lines += [f"{'':21}Fix: {check.fix}"] if check.fix else []
    if faults := [check.name for check in diagnosis.checks if check.status == "fault"]:
        data["error"] = f"These need fixing: {', '.join(faults)}."
    return Report(data, "\n".join(lines), diagnosis.exit_code)


def of_demo(done: Demo) -> Report:
    rows = [
        ["Model", "Camera", "mAP50"],
        ["source", "clear", f"{done.mAP50_clear:.1f}"],
        ["source", "fog", f"{done.mAP50_before:.1f}"],
        ["adapted without labels", "fog", f"{done.mAP50_after:.1f}"],
    ]
    ending = f"Verdict: {done.verdict}. The demo took {done.seconds:.0f} s.\nBefore and after: {done.picture}"
    return Report(asdict(done), "\n\n".join([_table(rows, text_columns=2), of_latencies(done.latency).text, ending]))


def _command(name: str, runs: Path) -> str:
    return shlex.join(["edge-sfda", name, *([] if runs == DEFAULT_RUNS else ["--runs", str(runs)])])


def _skipped(files: dict[str, str]) -> list[str]:
    return [f"Files skipped or left out: {len(files)}, such as {next(iter(files))}."] if files else []


def _table(rows: list[list[str]], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
