"""A job that logs to the server at a URL."""

import os
import signal
import warnings

import psutil

import safeckpt
from safeckpt.integrations import wandb as safe_wandb
from tests.distributed.launcher import until


def train(directory, url, stop=None, with_service=False):
    os.chdir(directory)
    folders = {f"WANDB_{name}DIR": directory for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    # With the server as its proxy, the client can reach nothing else.
    os.environ.update(folders, HTTP_PROXY=url, HTTPS_PROXY=url, http_proxy=url, https_proxy=url)
    os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=url, WANDB_API_KEY="0" * 40)
    os.environ.update(WANDB_X_DISABLE_STATS="true", WANDB_X_DISABLE_META="true")
    run = safe_wandb.init("root", project="p", entity="e", config={"lr": 0.1})
    facts = run.id, run.resumed, dict(run.config)
    callbacks = [safe_wandb.WandbCallback(run)]
    with safeckpt.CheckpointManager("root", config=run.config, callbacks=callbacks) as ckpt:
        ckpt.restore()
        run.config["parameters"] = 17
        while ckpt.global_step < 9:
            if ckpt.global_step == stop:
                signal.raise_signal(signal.SIGTERM)
                if with_service:  # as from a scheduler, which signals every process of a job
                    warnings.simplefilter("default")
                    (service,) = psutil.Process().children()
                    service.terminate()
                    until(lambda: service.status() == psutil.STATUS_ZOMBIE, "its end")  # noqa: B023
                    for _ in range(20):
                        run.log({"loss": 0})
            run.log({"step": ckpt.global_step})
            ckpt.step()
    run.finish()
    return facts
