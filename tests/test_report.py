import logging
import os
import re
import shutil
import stat
from html.parser import HTMLParser
from pathlib import Path

from edge_sfda.runs.workspace import REPORT_FILE

MARKUP = '"><script>{{7*7}}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_shows_the_run_and_what_came_after_it_and_needs_no_other_file(demo):
    path = demo / "runs/latest" / REPORT_FILE
    page = Page(path)
    for words in ("Chose the", "before and after", "Confidence", "graph contrast", "budget of", "CPUExecutionProvider"):
        assert words in page.text
    assert re.search(r"passed: [\d.]+% of", page.text) and "Relation matrices" in page.text
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert len(links) == 8 and all(link.startswith("data:image/jpeg") for link in links)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_file_and_class_names_stay_text(cli, model, frames, monkeypatch):
    monkeypatch.setattr(logging.getLogger("edge_sfda"), "propagate", False)  # xdist cannot send such a name
    shutil.copytree(frames, "cam")
    Path("cam/0000.png").rename(f"cam/{MARKUP}.png")
    Path(os.fsdecode(b"cam/<b>\xff.png")).touch()
    options = ("--classes", f"{MARKUP},人", "--recipe", "mean-teacher", "--epochs", 1, "--time-budget", "1h")
    page = Page(Path(cli("adapt", "--model", model, "--images", "cam", *options)["report"]))
    assert "script" not in dict(page.tags) and "人" in page.text
    assert f"{MARKUP}.png" in page.text and "<b>\\udcff.png" in page.text and page.text.count(MARKUP) > 1
