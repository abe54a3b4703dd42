"""Delete the checkpoints of a root that no retention rule protects.

Prints its plan, and deletes only with --yes. The rules are the manager's: what any of them
protects stays, and so do the latest checkpoint, any with a higher step and any that is pinned. The
latest and the best are verified first, so that a corrupt one never takes the place of a sound one.
It also removes what killed saves have left below the latest. It is safe while the run is training.
"""

import argparse

from safeckpt.catalog import Catalog, is_checkpoint
from safeckpt.cli import inventory, remains
from safeckpt.cli.inventory import Item
from safeckpt.cli.output import complain, counted, say, say_json, status_of
from safeckpt.cli.sources import add_common, locate, positive
from safeckpt.cli.verify import check
from safeckpt.errors import CheckpointNotFoundError
from safeckpt.format.notes import unmark
from safeckpt.policy.retention import Retention
from safeckpt.progress import human_size
from safeckpt.storage.base import Store, join
from safeckpt.storage.root import PRUNING, Root


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="a run's directory; path or URL")
    rules = parser.add_argument_group("rules (at least one --keep)")
    for flag, meaning in (
        ("--keep-last", "the last N distinct steps"),
        ("--keep-every", "the first checkpoint in each N steps"),
        ("--keep-best", "the N best by the run's monitor"),
    ):
        rules.add_argument(flag, type=positive, metavar="N", help=meaning)
    rules.add_argument("--monitor", metavar="METRIC", help="rank by this metric instead")
    rules.add_argument("--mode", choices=("min", "max"), help="which end of --monitor is best")
    parser.add_argument("--yes", action="store_true", help="carry out the plan")
    add_common(parser)


def run(args: argparse.Namespace) -> int:
    if not (args.keep_last or args.keep_every or args.keep_best):
        raise ValueError("Say what to keep: --keep-last, --keep-every or --keep-best.")
    if (args.monitor is None) != (args.mode is None):
        raise ValueError("--monitor and --mode go together, as in --monitor val_loss --mode min.")
    place = locate(args.root, args.storage_options, pick=False)
    if place.store.is_file(place.path) or is_checkpoint(place.store, place.path):
        raise ValueError(
            f"{place} is one file or checkpoint, not a root. Name the run's directory."
        )
    root = Root(place.store, place.path)
    expired = None
    while expired is None:
        found = inventory.survey(catalog := Catalog(root))
        unfinished = remains.survey(catalog)
        if not found:
            raise CheckpointNotFoundError(place.no_checkpoints())
        items = list(found.values())
        expired = _plan(place.store, items, args)
    actions = ["delete" if item.path in expired else "keep" for item in items]
    if not args.json:
        say(inventory.overview(items, actions))
    doomed = [name for name, item in found.items() if item.path in expired]
    doomed += [each.name for each in unfinished if each.is_dead]
    for item in items if args.yes else ():
        if item.path not in expired and PRUNING in item.notes.marks:  # by a prune that was killed
            unmark(root.store, join(root.path, item.name), PRUNING)
    stuck: dict[str, OSError] = {}
    for name in doomed if args.yes else ():
        try:
            if name not in found:
                root.delete(name)
            elif not catalog.delete(name, PRUNING):
                expired.remove(found[name].path)
                complain(f"{name} has just been pinned or scored. It stays.")
        except OSError as failure:  # which stops no other
            stuck[str(name)] = failure
    for each in unfinished:
        fate = "Deleted." if args.yes else "Would delete it."
        complain(f"{each} {fate if each.is_dead and str(each.name) not in stuck else 'It stays.'}")
    gone = [item for item in items if item.path in expired and item.name not in stuck]
    if args.json:
        deleted = {item.path for item in gone if args.yes}
        say_json(
            [
                {**item.facts(), "action": action, "deleted": item.path in deleted}
                for item, action in zip(items, actions, strict=True)
            ]
        )
    else:
        say(_outcome(gone, args.yes) if gone or not stuck else "Nothing was deleted.")
    errors = [*(item.error for item in items if item.error), *stuck.values()]
    for error in errors:
        complain(str(error))
    return status_of(errors)


def _plan(store: Store, items: list[Item], args: argparse.Namespace) -> set[str] | None:
    """The paths of those to delete. None if a writer's own retention has outdated the list."""
    ranking = (args.monitor, args.mode) if args.mode else inventory.saved_ranking(items)
    if args.keep_best and ranking is None:
        raise ValueError("This run had no monitor, so --keep-best needs --monitor and --mode.")
    monitor, mode = ranking or (None, None)
    retention = Retention(
        keep_last=args.keep_last,
        keep_every=args.keep_every,
        keep_best=args.keep_best,
        monitor=monitor,
        mode=mode,
    )
    inventory.mark(items, ranking)
    if args.keep_best and not any(item.best for item in items):
        raise ValueError(f"No checkpoint has a number for {monitor!r}. Nothing was deleted.")
    checked: set[str] = set()
    while True:
        for item in items:
            if isinstance(item.error, CheckpointNotFoundError):
                return None
            if item.status == "error":
                raise OSError(f"{item.error}\nSo no plan can be made. Nothing was deleted.")
        expired = {one.name for one in retention.expired(inventory.candidates(items))}
        expired -= {item.path for item in items if item.notes.protect(bool(args.keep_best))}
        pillars = [i for i in items if (i.latest or i.best) and i.path not in checked | expired]
        if not expired or not pillars:
            return expired
        checked.update(check(store, item).path for item in pillars)
        inventory.mark(items, ranking)


def _outcome(expired: list[Item], done: bool) -> str:
    if not expired:
        return "Nothing to delete."
    size = human_size(sum(item.stored.summary.size for item in expired if item.stored))
    what = f"{counted(len(expired), 'checkpoint')} ({size})"
    return f"Deleted {what}." if done else f"Would delete {what}. Add --yes to do it."
