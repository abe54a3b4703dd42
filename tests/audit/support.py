import sys
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")


def python(script, *arguments):
    return sys.executable, SCRIPTS / f"{script}.py", *arguments


def files_under(path):
    everything = [path, *path.rglob("*")]
    return {each: (each.stat().st_mtime_ns, each.stat().st_size) for each in everything}
