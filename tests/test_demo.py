import json

from PIL import Image

from edge_sfda.models.registry import load_model
from edge_sfda_export import evaluate


def test_the_demo_trains_goes_blind_in_fog_and_recovers(demo):
    result = json.loads((demo / "result.json").read_text())
    assert result["mAP50_clear"] > 60
    assert result["mAP50_before"] < result["mAP50_clear"] - 15
    assert result["verdict"] == "adapted" and result["mAP50_after"] > result["mAP50_before"] + 15
    assert [row["model"].rsplit(".")[-1] for row in result["latency"]] == ["pth", "onnx"]
    assert Image.open(demo / "before-after.png").width > 600
    assert not (demo / "camera.json").exists()


def test_the_model_that_was_adapted_to_fog_still_sees_on_a_clear_day(demo, trained):
    adapted, clear = demo / "runs/latest/model.pth", demo / "test-clear"
    before = json.loads((demo / "result.json").read_text())["mAP50_clear"]
    assert evaluate(adapted, clear, clear.with_suffix(".json")).mAP50 > before - 5
    old, new = (load_model(path).weights for path in (trained, adapted))
    statistics = [key for key in old if "running_" in key]
    assert statistics and all(old[key].equal(new[key]) for key in statistics)
