"""mAP50 and time of each recipe on each shift. With --ablation, the default less one ingredient at a time."""

from statistics import fmean

from trials import REAL_SHIFTS, Trial, argument_parser, run_trials
from variants import ABLATIONS


def main() -> None:
    parser = argument_parser(__doc__, REAL_SHIFTS)
    parser.add_argument("--recipes", nargs="+", default=["mean-teacher", "paper", "default"])
    parser.add_argument("--ablation", action="store_true")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    variants = ["default", *ABLATIONS] if args.ablation else args.recipes
    trials = [
        Trial(shift, variant, seed) for variant in variants for shift in args.shifts for seed in range(args.seeds)
    ]
    rows = run_trials(trials + [Trial(shift, "source") for shift in args.shifts], args)

    source = fmean(row["mAP50"] for row in rows if row["variant"] == "source")
    print(f"| | {' | '.join(args.shifts)} | Mean gain | Mean seconds |\n{'|---' * (len(args.shifts) + 3)}|")
    for variant in ["source", *variants]:
        own = [row for row in rows if row["variant"] == variant]
        cells = [", ".join(_cell(row) for row in own if row["shift"] == shift) for shift in args.shifts]
        gain, seconds = fmean(row["mAP50"] for row in own) - source, fmean(row.get("seconds", 0) for row in own)
        print(f"| {variant} | {' | '.join(cells)} | {gain:+.1f} | {seconds:.0f} |")


def _cell(row: dict) -> str:
    return f"{row['mAP50']:.1f}" + (" (kept)" if row.get("verdict") == "kept-source" else "")


if __name__ == "__main__":
    main()
