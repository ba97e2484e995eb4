"""`report.html`. Its content is kept beside it, so that `export` and `bench` can add theirs."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from edge_sfda.files import is_own_folder, read_json, replacing, write_json
from edge_sfda.runs.workspace import REPORT_FILE

CONTENT_FILE = "report.json"


def write_report(run: Path, content: dict[str, Any]) -> None:
    pages = Environment(loader=PackageLoader("edge_sfda.runs"), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters["duration"] = lambda seconds: str(timedelta(seconds=round(seconds)))
    page = pages.get_template(REPORT_FILE).render(content, name=run.resolve().name)
    write_json(run / CONTENT_FILE, content, private=True)
    with replacing(run / REPORT_FILE, private=True) as draft:
        draft.write_text(page, "utf-8", "backslashreplace")  # file names need not be text


def add_to_report(run: Path, sections: dict[str, dict[str, Any]]) -> None:
    """Rows replace those of the same name. A folder without a report, or someone else's, is left alone."""
    if is_own_folder(run) and os.access(run / CONTENT_FILE, os.W_OK) and os.access(run, os.W_OK):
        content = read_json(run / CONTENT_FILE, dict[str, Any], "a report's content")
        write_report(run, content | {name: content.get(name, {}) | rows for name, rows in sections.items()})
