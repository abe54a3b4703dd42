"""What reading has to say when it cannot be exact."""

from collections.abc import Sequence

START_OVER = "restore with this loader's name in skip=[...] to start its epochs over."
REWOUND = "rewound it at every batch"
_OWN_STATE = "Give it state_dict() and load_state_dict()."


def old_order(name: str, fault: str) -> str:
    return (
        f"safeckpt 0.1.0 saved this pass over {name}, and {fault}, so the run has not trained on "
        "the data that torch's loader gives. The pass goes on as it began, and the next is right. "
        f"To leave it now, {START_OVER}"
    )


def other_order(name: str) -> str:
    return (
        f"{name} gave another order on resume than in the pass that was saved, so some samples "
        f"are repeated and others skipped. It depends on something that is not saved. {_OWN_STATE}"
    )


def other_sharding(name: str) -> str:
    return (
        f"{name} divides the batches among ranks otherwise than in the pass that was saved, so "
        "the rest of that pass repeats some samples and skips others. To avoid it, change between "
        "one process and several at an epoch's end."
    )


def lasting(name: str) -> str:
    return (
        f"{name} is an iterator that goes on from one pass to the next. It cannot be saved, so a "
        "resume will start it over. Make it anew in __iter__, or give the class that holds it "
        "state_dict() and load_state_dict()."
    )


def unsaved(numbers: Sequence[str]) -> str:
    return (
        f"{numbers[0]} starts over, because reading also changed something beside it that cannot "
        f"be saved. If the samples depend on it, as on a count of passes, they are not exact. "
        "Give the dataset or sampler state_dict() and load_state_dict()."
    )


def other_workers(name: str, then: int, now: int) -> str:
    return (
        f"{name} changes itself as it is read, and was saved with num_workers={then}. With "
        f"num_workers={now} those changes start over. If the samples depend on them, use the old "
        "number."
    )
