"""The audit of a function, with a thread for each run, which saves the start of a Python."""

import contextlib
import secrets
import threading
import traceback

import pytest

from safeckpt import hooks, rng
from safeckpt.audit import runs
from safeckpt.audit.recording import observer, session


class Stopped(BaseException):
    pass


@contextlib.contextmanager
def audit_on_threads(directory):
    def stop(self):
        self._folder.write_status(self._status)
        for built in self._built():  # a real process takes its background save with it
            built.manager.wait()
        raise Stopped

    def launch(script, folder, plan, hash_seed, say):
        folder.path.mkdir(exist_ok=True)
        folder.plan.write_text(plan.model_dump_json())
        folder.output.touch()
        observer.install(str(folder.path), pytest.fail)
        rng.reseed_global(secrets.randbits(64))
        status = []

        def process():
            try:
                script()
                status.append(0)
            except Stopped:
                status.append(None)
            except Exception:
                folder.output.write_text(traceback.format_exc())
                status.append(1)

        thread = threading.Thread(target=process)
        thread.start()
        thread.join()
        return status[0]

    tracer = threading.gettrace()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("PYTHONHASHSEED", "0")  # all runs share this process's
        patch.setattr(session.Session, "_stop", stop)
        patch.setattr(runs, "launch", launch)
        patch.setattr(runs, "check_command", lambda script: None)
        patch.setattr(session, "_keep_sockets_in", lambda directory: None)
        patch.setattr(hooks, "observer", None)  # to be put back
        yield lambda script, at=None, steps=None: runs.audit(script, at, steps, lambda _: None)
    threading.settrace(tracer)
    assert not list(directory.iterdir())
