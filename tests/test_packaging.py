import os
import subprocess
import sys
import zipfile
from pathlib import Path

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
