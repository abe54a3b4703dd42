"""Test whether a training script resumes exactly.

Runs COMMAND unchanged, with its managers pointed at a scratch root. The first run saves at step K
and goes on for N steps. A new process resumes from K, and every step is compared. The same is
done for each kind of save that the script has made by then, and for its last if it has ended.
"""

import argparse

from safeckpt.cli.output import FAILED, FINDING, GOOD, complain, say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--at K] [--steps N] [--json] -- COMMAND ..."
    parser.add_argument(
        "--at",
        type=_positive,
        metavar="K",
        help="the step to save at (default: early in the second epoch if epochs are short, else 7)",
    )
    parser.add_argument(
        "--steps",
        type=_positive,
        metavar="N",
        help="how many steps to compare (default: one epoch if epochs are short, and at least 10)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="what starts the training, such as: python train.py --lr 0.1",
    )


def run(args: argparse.Namespace) -> int:
    from safeckpt.audit import runs  # the other commands need none of this
    from safeckpt.cli import audit_report as report

    command = args.script[1:] if args.script[:1] == ["--"] else args.script
    try:
        verdict = runs.audit(command, args.at, args.steps, report.announce)
    except runs.CannotAudit as failure:
        if args.json:
            say(report.failure_json(failure))
        complain(report.failure_text(failure))
        return FAILED
    say(report.verdict_json(verdict) if args.json else report.verdict_text(verdict))
    return FINDING if verdict.difference else GOOD


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
