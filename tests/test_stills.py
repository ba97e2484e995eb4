"""Unusual image files, from decoding to what `predict` writes."""

import json
import stat
import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from edge_sfda.data.frames import stills
from edge_sfda.errors import UnreadableFrameError
from edge_sfda_export import predict
from helpers import scene

PICTURE = stills.to_picture(scene())


@pytest.mark.parametrize("name", ["a.png", "a.pgm", "a.gif", "a.avif"])
def test_content_decides_the_format(name, tmp_path):
    PICTURE.save(tmp_path / name, "JPEG", quality=98)
    assert (stills.read_frame(tmp_path / name).float() - scene()).abs().mean() < 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_damaged_tag_does_not_spoil_the_orientation(orientation, tmp_path):
    turn = struct.pack("<HHIHxx", 0x0112, 3, 1, orientation)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"dpi")
    for name, tags in (("sound.jpg", [turn]), ("damaged.jpg", [turn, resolution_as_text])):
        PICTURE.save(
            tmp_path / name, exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
        )
    with Image.open(tmp_path / "sound.jpg") as sound:
        expected = np.asarray(ImageOps.exif_transpose(sound))
    assert np.array_equal(stills.read_frame(tmp_path / "damaged.jpg").permute(1, 2, 0), expected)
    assert stills.upright_size(tmp_path / "damaged.jpg") == expected.shape[:2]


def test_a_picture_whose_exif_is_noise_is_read_as_stored(tmp_path):
    PICTURE.save(tmp_path / "a.png", exif=b"Exif\0\0not a TIFF header")
    assert torch.equal(stills.read_frame(tmp_path / "a.png"), scene())


@pytest.mark.parametrize(
    ("magic", "channels", "largest"), [("P5", 1, 4095), ("P5", 1, 65535), ("P6", 3, 65535), ("P2", 1, 1023)]
)
def test_deep_netpbm_files_give_the_sensors_counts(magic, channels, largest, tmp_path):
    values = np.random.default_rng(0).integers(0, largest, (5, 7, channels)).astype(">u2")
    body = " ".join(map(str, values.flat)).encode() if magic == "P2" else values.tobytes()
    content = f"{magic}\n# camera\n7 5\n{largest}\n".encode() + body
    (tmp_path / "a.pnm").write_bytes(content)
    assert np.array_equal(stills.deep_values(tmp_path / "a.pnm"), values)
    (tmp_path / "a.pnm").write_bytes(content[:-20])
    with pytest.raises(UnreadableFrameError, match="truncated"):
        stills.deep_values(tmp_path / "a.pnm")


def test_predict_writes_every_picture_for_its_owner_alone(fcos, tmp_path):
    cam, out = tmp_path / "cam", tmp_path / "out"
    (cam / "odd").mkdir(parents=True)
    out.mkdir(mode=0o755)
    sizes = {f"a{suffix}": (40, 24) for suffix in stills.EXTENSIONS}
    sizes |= {"odd/dot.png": (1, 1), "odd/row.png": (stills.MOST_ELONGATED, 1), "odd/column.PNG": (2, 250)}
    for name, size in (sizes | {"line.png": (2000, 2)}).items():
        PICTURE.resize(size).save(cam / name)
    done = predict(fcos, cam, out, draw_above=0, device="cpu")
    assert done.images == len(sizes) and list(done.skipped_files) == ["line.png"]
    assert "2000×2, thinner" in done.skipped_files["line.png"]
    assert {name: stills.upright_size(out / name)[::-1] for name in sizes} == sizes
    assert len(json.loads(done.detections_file.read_text())) == done.detections > 0
    assert {stat.S_IMODE((out / name).stat().st_mode) for name in (*sizes, done.detections_file)} == {0o600}
