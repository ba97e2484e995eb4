"""How well the gate's label-free judgement tracks true AP, over real candidates and ruined ones."""

from statistics import median

import numpy as np

from shifts import GENERATED
from trials import REAL_SHIFTS, Trial, argument_parser, run_trials

NOISE = 1.5  # mAP50


def rank_correlation(candidates: list[dict]) -> float:
    ranks = [np.argsort(np.argsort([each[key] for each in candidates])) for key in ("gain", "true_gain")]
    return float(np.corrcoef(*ranks)[0, 1])


def main() -> None:
    args = argument_parser(__doc__, [*REAL_SHIFTS, "street/clear", *GENERATED]).parse_args()
    rows = run_trials([Trial(shift, "default", audit=True) for shift in args.shifts], args)
    rows = [row for row in rows if "candidates" in row]
    candidates = [each | {"shift": row["shift"]} for row in rows for each in row["candidates"]]
    worse = [each for each in candidates if each["true_gain"] < -NOISE]
    better = [each for each in candidates if each["true_gain"] > NOISE]
    print(f"{len(candidates)} candidates over {len(rows)} shifts")
    within = median(rank_correlation(row["candidates"]) for row in rows)
    print(f"Rank correlation: {rank_correlation(candidates):.2f} overall, {within:.2f} within a shift (median)")
    for title, group, mistakes in (
        ("Worse but accepted", worse, [each for each in worse if not each["objections"]]),
        ("Better but refused", better, [each for each in better if each["objections"]]),
    ):
        print(f"{title}: {len(mistakes)} of {len(group)}")
        for each in mistakes:
            print(f"  {each['shift']}, {each['name']}: {each['true_gain']:+.1f} mAP50. {'; '.join(each['objections'])}")


if __name__ == "__main__":
    main()
