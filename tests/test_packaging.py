import os
import subprocess
import sys
import zipfile
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def test_the_wheel_adapts_and_exports_outside_the_checkout(model, frames, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    packages = {path.name for path in (tmp_path / "site").iterdir() if path.suffix != ".dist-info"}
    assert packages == {"edge_sfda", "edge_sfda_cli", "edge_sfda_export"}

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    for arguments in (["adapt", "--model", model, "--images", frames], ["export"]):
        subprocess.run([sys.executable, "-m", "edge_sfda_cli", *arguments], check=True, cwd=tmp_path, env=environment)
    assert (tmp_path / "runs/latest/model.onnx").exists()


@pytest.mark.parametrize(
    ("name", "version", "accepted"),
    [
        ("torch", "2.5.0a0+872d972e41.nv24.08", True),
        ("torchvision", "0.20.0a0+afc54f7", True),
        ("numpy", "1.26.4", True),
        ("numpy", "2.2.6", False),
    ],
)
def test_an_install_on_jetpack_6_keeps_nvidias_torch_and_its_numpy(name, version, accepted):
    jetson = {"platform_machine": "aarch64", "python_version": "3.10", "extra": ""}
    wanted = [each for each in map(Requirement, requires("edge-sfda")) if each.name == name]
    binding = [each for each in wanted if not each.marker or each.marker.evaluate(jetson)]
    assert binding and all(each.specifier.contains(version, prereleases=True) for each in binding) == accepted


def test_the_makefile_finds_the_pinned_python_or_says_how_to_get_it(tmp_path):
    def make_venv(version):
        (tmp_path / ".python-version").write_text(f"{version}\n")
        command = ["sh", ROOT / "scripts/make-venv.sh", "", "--without-pip"]
        path = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path)}
        return subprocess.run(command, cwd=tmp_path, env=path, capture_output=True, text=True)

    missing = make_venv("3.99")
    assert missing.returncode == 1 and "uv python install 3.99" in missing.stderr
    own = "{}.{}".format(*sys.version_info)
    (tmp_path / f"python{own}").write_text("#!/bin/sh\nexit 127\n")  # pyenv's shim, when it leads nowhere
    (tmp_path / f"python{own}").chmod(0o755)
    (installed := tmp_path / f".pyenv/versions/{own}.1/bin").mkdir(parents=True)
    (installed / "python").symlink_to(Path(sys.executable).resolve())
    assert make_venv(own).returncode == 0 and f"version = {own}." in (tmp_path / ".venv/pyvenv.cfg").read_text()
