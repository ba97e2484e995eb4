"""Telling a description's notes from the keys that were meant to change predictions, and would not."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from edge_sfda.models.spec import NOTES
from edge_sfda.models.torchvision.build import USUAL_NORMALISATION

# Names are matched in lower case and without separators, so that scoreThresh is score_thresh.
_THRESHOLD = "(th|thr|thres|thresh|threshold)"
_SCORE = "(box|det|detection|test|roi)?(min)?(score|conf|confidence)"
SYNONYMS = {
    "image_mean": "(image|img|pixel|input|rgb|channel|norm|normali[sz](e|ation))?means?(values|rgb)?|offsets",
    "image_std": "(image|img|pixel|input|rgb|channel|norm|normali[sz](e|ation))?(stds?|stde?v|stddev)(values|rgb)?",
    "image_mean and image_std": "(image|img|pixel|input)?norm(ali[sz](e|ation)|cfg)?|(rescale|(net)?scale)factor",
    "box_score_thresh or score_thresh": f"{_SCORE}({_THRESHOLD}(test)?)?|(box|det|detection)?{_THRESHOLD}",
    "box_nms_thresh or nms_thresh": f"(box|test)?(nms|iou|nmsiou|iounms|overlap)({_THRESHOLD}(test)?)?",
    "box_detections_per_img or detections_per_img": (
        "(box)?(max(num)?(dets?|detections?|boxes|objects)?|detections|dets)per(img|image)"
        "|max(num)?(dets?|detections?|boxes|objects)|(keep)?topk"
    ),
    "rpn_pre_nms_top_n_test and rpn_post_nms_top_n_test": "(rpn)?(pre|post)nms(top[nk])?(test)?|(max|num)proposals",
    "rpn_nms_thresh": f"rpn(nms|iou|nmsiou){_THRESHOLD}?",
    "rpn_score_thresh": f"rpn(score|conf|confidence)?{_THRESHOLD}",
    "min_size and max_size": (
        "(input|image|img|target|test|inference)(size|sz|shape|resolution|width|height)|resize|resolution|size"
        "|(min|max)(imum)?(image|img|input)?(size|side|dim|dimension)(test)?|(short|long)(est)?(side|edge)"
    ),
    "classes": (
        "(class|label|category)(names?|labels|list|map|mapping)|names|labels|categories|thingclasses"
        "|(id|idx|index)(2|to)(label|class|name)|(label|class|name)(2|to)(id|idx|index)"
    ),
    "anchor_sizes": "anchors|(anchor)?(sizes|scales)",
    "aspect_ratios": "(anchor)?(aspect)?ratios",
    "norm_eps": "(bn|batchnorm|norm)eps(ilon)?",
    "pixel_range": "(input|value|raw)range",
}
# What cannot be honoured, with the values that ask for nothing new.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "sizedivis(ible|or|ibility)": (32,),
    "fixedsize|skipresize|letterbox|softnms|(class)?agnostic(nms)?|(to|use|is)?bgr|swaprb": (False,),
    "keep(aspect)?ratio": (True,),
    "b?boxregweights": ([10, 10, 5, 5],),
    "(box)?roi(pool|align)|boxhead|boxpredictor|rpnhead|head|(rpn)?anchorgenerator": (),
    "(min|max)ratio|defaultbox(es|generator)?": (),
    "(roi|pooler)?samplingratio": (2,),
    "(roi|pooler)(output)?(size|resolution)": (7, [7, 7]),
    "canonicalscale": (224,),
    "canonicallevel": (4,),
    "(replacestridewith)?dilation": (False, [False] * 3),
    "channelorder|colou?r(order|format|space|mode)|(input|pixel)format": ("rgb", "RGB"),
    "interpolation": ("bilinear", "BILINEAR"),
}
# Groups and keys that record how a model was made or how it scored.
RECORDS = re.compile(
    "train|valid|^val$|eval|metric|result|scores|history|hyper|hparams|^args$|optim|sched|aug|dataset|^data$|^meta"
)
CANNOT_MISLEAD = ("arch", "num_classes")  # the weights are checked against them


def misleading_keys(unknown: Mapping[str, Any], stated: Mapping[str, Any], above: str = "") -> Iterator[str]:
    """What is wrong with each one. `stated` has every known key, with its value as in JSON."""
    for key, value in unknown.items():
        name, place = _squashed(key), above + key
        if value is None or name == NOTES:
            continue
        if RECORDS.search(name):
            # Thresholds there may be those of a test. The normalisation is the model's, wherever it stands.
            if isinstance(value, dict):
                own = {each: value[each] for each in USUAL_NORMALISATION if each in value}
                yield from misleading_keys(own, stated, f"{place}.")
        elif (usual := _matching(UNSUPPORTED, name)) is not None:
            if value not in usual:
                yield f"{place} would change predictions, and is not supported"
        elif meant := _known_as(name, value, stated):
            if value not in [stated[each] for each in re.findall(r"\w+", meant) if each in stated]:
                yield f"{place} is not read. Give it as {meant}{', at the top level' if above else ''}"
        elif isinstance(value, dict):
            yield from misleading_keys(value, stated, f"{place}.")


def _known_as(name: str, value: object, stated: Mapping[str, Any]) -> str | None:
    if isinstance(value, str) and not re.match(r"[\d.\[(]+(\b|[ex])|\w+,", value):  # such as "labels": "train.json"
        stated = {"extra_blocks": None}
    elif meant := _matching({pattern: key for key, pattern in SYNONYMS.items()}, name):
        return meant
    spellings = {_squashed(key): key for key in stated if key not in CANNOT_MISLEAD}
    return next((spellings[each] for each in get_close_matches(name, spellings, 1, cutoff=0.84)), None)


def _matching(by_pattern: Mapping[str, Any], name: str) -> Any:
    return next((value for pattern, value in by_pattern.items() if re.fullmatch(pattern, name)), None)


def _squashed(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())
