import json

from PIL import Image


def test_the_demo_trains_goes_blind_in_fog_and_recovers(demo):
    result = json.loads((demo / "result.json").read_text())
    assert result["mAP50_clear"] > 60
    assert result["mAP50_before"] < result["mAP50_clear"] - 15
    assert result["verdict"] == "adapted" and result["mAP50_after"] > result["mAP50_before"] + 15
    assert [row["model"].rsplit(".")[-1] for row in result["latency"]] == ["pth", "onnx"]
    assert Image.open(demo / "before-after.png").width > 600
    assert not (demo / "camera.json").exists()
