"""Importing this keeps cloud clients and trackers off the network, in child processes too.

It has to come before any of them is imported: some probe the cloud's metadata address right then.
"""

import os

os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    GCSFS_NO_TELEMETRY="1",
    DO_NOT_TRACK="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
)
