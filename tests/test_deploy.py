"""The units, and the playbook's logic. A script stands in for edge-sfda, so that any outcome can be staged."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DEPLOY = Path(__file__).parent.parent / "deploy"
STAND_IN = """#!/bin/sh
echo "$1" >> "$EDGE_SFDA_RUNS/calls"
cat "$EDGE_SFDA_RUNS/$1.json"
! grep -q error "$EDGE_SFDA_RUNS/$1.json"
"""


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_units():
    units = [path for path in (DEPLOY / "systemd").iterdir() if path.suffix != ".env"]
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True, check=True)
    assert len(units) == 3 and "edge-sfda" not in done.stderr


def play(folder, outcomes):
    (command := folder / "edge-sfda").write_text(STAND_IN)
    command.chmod(0o755)
    hosts = {}
    for host, outcome in outcomes.items():
        (run := folder / f"{host}'s runs/0001").mkdir(parents=True)
        findings = {"chosen": "new", "candidates": [{"name": "new", "gain": 0.25}]} if outcome == "adapted" else {}
        adapted = {
            "run": str(run),
            "verdict": outcome,
            "reasons": ["{{ 7*7 }}"],
            "findings": findings,
            "skipped_files": {},
        }
        answers = {"adapt": adapted, "export": {}, "promote": {"changed": True, "current": str(run)}}
        answers["promote"]["pinned"] = host == "junk"
        answers |= {outcome: {"error": "It broke."}} if outcome in answers else {}
        for name, answer in answers.items():
            (run.parent / f"{name}.json").write_text(json.dumps(answer))
        for name in ("run.json", "report.html"):
            (run / name).write_text(host)
        hosts[host] = {"edge_sfda_runs": str(run.parent)}
    shared = {"ansible_connection": "local", "ansible_python_interpreter": sys.executable, "ansible_pipelining": True}
    shared |= {"edge_sfda_command": str(command), "edge_sfda_model": "m", "edge_sfda_images": "i"}
    shared["edge_sfda_results"] = str(folder / "results")
    (folder / "hosts.json").write_text(json.dumps({"cameras": {"hosts": hosts, "vars": shared}}))
    done = subprocess.run(
        [sys.executable, "-m", "ansible", "playbook", "-i", folder / "hosts.json", DEPLOY / "ansible/fleet.yml"],
        env=os.environ | {"ANSIBLE_HOME": str(folder), "LC_ALL": "C.UTF-8"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2, done.stdout + done.stderr
    return [re.split(r"\s\s+", row) for row in re.findall(r'^ +"(.*)",?$', done.stdout.split("worst first")[1], re.M)]


def test_the_table_is_worst_first_and_only_records_are_collected(tmp_path):
    assert play(tmp_path, {"good": "adapted", "junk": "kept-source", "broken": "export"})[1:] == [
        ["broken", "export failed", "0", "It broke."],
        ["junk", "kept-source", "0", "0001 (pinned)", "{{ 7*7 }}"],
        ["good", "adapted", "+25%", "0", "0001", "{{ 7*7 }}"],
    ]
    collected = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("results/*/*/*")}
    assert collected == {f"results/{host}/0001/run.json" for host in ("good", "junk", "broken")}


def test_a_failed_canary_holds_the_fleet_back(tmp_path):
    rows = play(tmp_path, {"canary": "adapt", "other": "adapted"})
    assert [row[:2] for row in rows[1:]] == [["canary", "adapt failed"], ["other", "not run"]]
    assert [path.read_text() for path in tmp_path.glob("*/calls")] == ["adapt\n"]
