"""The audit's verdict in words, and as JSON."""

import json
import sys
import textwrap
from collections.abc import Collection

from safeckpt.audit.diagnosis.compare import Difference
from safeckpt.audit.diagnosis.verdict import Verdict
from safeckpt.audit.processes.launch import CannotAudit
from safeckpt.cli.output import printable, say

_MOST_SUSPECTS, _MOST_IN_A_NOTE = 4, 20
_THINGS = {
    "batch": "the batch from {}",
    "foreign batch": "the batch from {}",
    "position": "the position of {}",
    "random": "a random stream, {}",
    "rate": "a learning rate, {}",
    "tensor": "the tensor {}",
    "end": "the end of {}",
}
#: For each cause, the explanation and the remedy. ``{}`` stands for the suspects.
_CAUSES = {
    "unregistered": ("Not registered, and so not restored: {}.", ""),
    "read-ahead": (
        "Something reads ahead of the loop from {}, as a prefetcher does. The checkpoint counts "
        "the batches that wait in it as used, so a resume skips them.",
        "Write `for batch in loader.track(prefetcher)`, which counts what the loop gets.",
    ),
    "hash-order": (
        "Something depends on the order of a set or on hash(), which changes from process to "
        "process: with the first run's PYTHONHASHSEED, the resume is exact.",
        "Sort it, as in sorted(set(words)), or keep it in the manager's extra.",
    ),
    "data": (
        "The data is different in each process. That comes from an unseeded random_split or "
        "shuffle, a directory listing, or a generator that is made anew for each sample.",
        "Seed it, as in random_split(..., generator=torch.Generator().manual_seed(0)), and sort "
        "listings.",
    ),
    "unseeded": (
        "Drawn anew in each process, and not registered: {}. If training does not use that, the "
        "script is not deterministic.",
        "Register it, as in objects={'name': value}, or draw it from a seeded generator.",
    ),
    "not-restored": (
        "restore() did not bring back what was saved: {}.",
        "Look for it in skip=[...], and check that load_state_dict() sets all that state_dict() "
        "returns.",
    ),
    "loop": (
        "The resumed loop does not go on with the saved pass of {}. A peek or an extra pass after "
        "restore() uses it up, or the loop counts an epoch's batches from zero again.",
        "Write the outer loop as `for epoch in loader.epochs(n)`. To cap an epoch, iterate "
        "`loader.take(n)`, and not an islice or an enumerate with a break.",
    ),
    "early-save": (
        "A resume from step() is exact, and one from {} is not. The code that follows that call "
        "changes the state, as a scheduler's step does, and a resume does not run it.",
        "Call save() after everything else in the step or the epoch.",
    ),
    "random": (
        "The resume draws other random numbers than the first run did. Something draws or seeds "
        "between restore() and the loop, or after step() in the loop's body.",
        "Call restore() just before the loop, and step() last in its body.",
    ),
    "length": (
        "The resumed run does not end where the first one did.",
        "Count from the restored place: range(ckpt.global_step, steps), or loader.epochs(n).",
    ),
    "missing-state": (
        "Some state is missing, since two resumes agree with each other. It is not registered, or "
        "the loop changes it after step(), or code after restore() resets it.",
        "Call restore() just before the loop and step() last in its body, and register whatever "
        "the loop carries from one step to the next.",
    ),
    "nondeterministic": (
        "The script is not deterministic: two resumes from one checkpoint differ from each other, "
        "so no checkpoint can make it exact.",
        "Call torch.use_deterministic_algorithms(True), turn off cudnn.benchmark, and look for "
        "results that depend on the time, on threads or on an unseeded generator.",
    ),
}
_REGISTER = {
    "scheduler": "Pass it to the manager: scheduler=..., or objects={...} for a second one.",
    "optimizer": "Pass it to the manager: optimizer=..., or objects={...} for a second one.",
    "scaler": "Pass it to the manager as scaler=...",
    "loader": "Build it as safeckpt.DataLoader, and pass it to the manager as loader=...",
    "count": "Use the manager's global_step, its extra, or a module's buffer.",
    "tensor": "Keep it in the manager's extra. If it is a batch that the loop has fetched ahead, "
    "use a safeckpt.DataLoader and `for batch in loader.track(prefetcher)`.",
    "number": "Keep the value in the manager's extra, or in a module's buffer.",
}
_NOTES = {
    "later": "No save after step {} was tested. To reach a later save(), or the one at the end, "
    "pass more --steps or shorten the run.",
    "missed": "Not tested, as it did not come in a second run: {}.",
    "restarts": "Not registered, and different after a resume: {}. That is harmless in what is "
    "only printed. Register anything else, such as an average of the weights.",
    "clock": "Left out, as different in every run like a clock: {}.",
    "scheduler": "Not registered: {}. That made no difference here; to be sure, pass it to the "
    "manager, or audit with an --at that comes after it has stepped.",
    "managers": "Several managers restore: {}. The audit saves them together, but a kill can leave "
    "them at different steps, and that resume is not exact. Give all objects to one manager.",
    "root": "The root has another name in each run, now {}. A real resume needs the old one.",
}


def announce(message: str) -> None:
    say(f"audit: {message}", sys.stderr)


def _listed(names: Collection[str], most: int) -> str:
    more = len(names) - most
    return ", ".join(list(names)[:most]) + (f" and {more} more" if more > 0 else "")


def _advice(verdict: Verdict) -> tuple[str, str]:
    explanation, remedy = _CAUSES[verdict.cause or ""]
    if verdict.suspects and verdict.cause == "nondeterministic":
        explanation += " But first register {}: if training uses it, that alone explains this."
    elif verdict.suspects and "{}" not in explanation:
        explanation += " Look at {}."
    if not remedy:
        kind = next(iter(verdict.suspects.values()))
        remedy = _REGISTER.get(kind, "Pass it to the manager, as in objects={'name': value}.")
    return explanation.format(_listed(verdict.suspects, _MOST_SUSPECTS)), remedy


def _notes(verdict: Verdict) -> list[str]:
    notes = verdict.notes.items()
    return [_NOTES[kind].format(_listed(names, _MOST_IN_A_NOTE)) for kind, names in notes]


def _thing(difference: Difference) -> str:
    thing = _THINGS.get(difference.kind, "{}").format(difference.name)
    if "#" in (difference.first[:1], difference.resumed[:1]):  # digests tell a reader nothing
        return thing
    return f"{thing}: {difference.first} in the first run, {difference.resumed} in the resume"


def verdict_text(verdict: Verdict) -> str:
    found, rows = verdict.difference, []
    if found is None:
        ranks = f" on {verdict.ranks} ranks" if verdict.ranks > 1 else ""
        headline = (
            f"Exact: resumed from step {verdict.saved_at}, the script repeats every step up to "
            f"{verdict.last_step} bit for bit{ranks}."
        )
    else:
        rank = f" on rank {found.rank}" if verdict.ranks > 1 else ""
        headline = f"Diverged at step {found.step}{rank}, resumed from step {verdict.saved_at}."
        explanation, remedy = _advice(verdict)
        rows = [("differs", _thing(found)), ("cause", explanation), ("remedy", remedy)]
    lines = [headline]
    rows += [("save", verdict.saves[-1])] if found and len(verdict.saves) > 1 else []
    rows += [("saves", ", ".join(verdict.saves))] if verdict.saves and not found else []
    for label, text in rows + [("note", note) for note in _notes(verdict)]:
        lines += textwrap.wrap(
            printable(text),
            100,
            initial_indent=f"  {label:9}",
            subsequent_indent=" " * 11,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def verdict_json(verdict: Verdict) -> str:
    found = verdict.difference
    explanation, remedy = _advice(verdict) if found else (None, None)
    fields = ("step", "rank", "kind", "name", "first", "resumed")
    result = {
        "result": "diverged" if found else "exact",
        "saved_at": verdict.saved_at,
        "last_step": verdict.last_step,
        "ranks": verdict.ranks,
        "saves": verdict.saves,
        "difference": found and {name: getattr(found, name) for name in fields},
        "cause": verdict.cause,
        "suspects": list(verdict.suspects),
        "explanation": explanation,
        "remedy": remedy,
        "notes": _notes(verdict),
    }
    return json.dumps(result, indent=2)


def failure_text(failure: CannotAudit) -> str:
    lines = [str(failure)]
    if failure.output:
        lines.append("Its output ended with:")
        lines += [f"  {line}" for line in failure.output.split("\n")]
    return "\n".join(lines)


def failure_json(failure: CannotAudit) -> str:
    result = {"result": "failed", "explanation": str(failure), "output": failure.output}
    return json.dumps(result, indent=2)
