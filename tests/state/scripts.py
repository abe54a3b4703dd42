"""The scripts that need torch alone, so that one new process resumes them all."""

from tests.state import changing_scripts, epoch_scripts, module_scripts, optimizer_scripts

SCRIPTS = optimizer_scripts.SCRIPTS | module_scripts.SCRIPTS | epoch_scripts.SCRIPTS
SCRIPTS |= changing_scripts.SCRIPTS
