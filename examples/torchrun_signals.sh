#!/bin/sh
# torchrun, with the options that leave its ranks time to save when the job is signalled:
#
#   examples/torchrun_signals.sh --standalone --nproc-per-node=2 train.py
#
# torchrun dies of a signal that is not in its list, and tells no rank. It kills the ranks once the
# timeout has passed: keep that above one step and one save, and below the scheduler's grace time.
exec torchrun \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2 \
    --shutdown-timeout=100 \
    "$@"
