"""The commands against an S3 server on loopback."""

import json

import pytest

from tests import servers
from tests.cli.runs import train


@pytest.fixture(scope="module")
def server():
    with servers.moto() as server:
        yield server


@pytest.fixture
def remote(cli, server):
    return lambda *arguments: cli(*arguments, "--storage-options", json.dumps(server.options))


def test_every_command_works_on_urls(remote, server, root):
    url, pickled, ours = server.url("run"), server.url("out/all.pt"), server.url("out/all.st")
    train(url, storage_options=server.options)
    listed = remote("list", f"{url}/", "--json").json
    assert [one["step"] for one in listed] == [2, 4, 6, 8]
    assert remote("show", f"{url}@best", "--json").json["path"] == listed[1]["path"]
    assert remote("diff", url, root, "--name", "model").status == 0
    assert remote("export", url, server.url("out/model.safetensors")).status == 0
    assert remote("diff", root, server.url("out/model.safetensors")).status == 0
    assert remote("export", url, pickled).status == 0
    assert "the source itself" in remote("import", pickled, pickled).err
    assert "inside a checkpoint" in remote("export", url, listed[0]["path"] + "/x.pt").err
    assert remote("import", pickled, ours).status == 0
    assert remote("verify", url, ours, listed[0]["path"]).status == 0

    files = server.filesystem()
    file = listed[3]["path"] + "/model-00000.safetensors"
    files.pipe_file(file, files.cat_file(file)[:-1] + b"?")
    status, out, _ = remote("verify", url)
    assert status == 1 and f"{file}: tensor 'model/2.bias'" in out
    assert remote("prune", url, "--keep-last", "1", "--yes").status == 1
    assert [one["step"] for one in remote("list", url, "--json").json] == [6, 8]


def test_a_mistyped_prefix_or_bucket_is_could_not_run(remote, server):
    for url, words in ((server.url("typo"), "does not exist"), ("s3://typo/run", "bucket")):
        for command in ("list", "verify"):
            status, _, err = remote(command, url)
            assert status == 2 and words in err
            assert server.options["secret"] not in err
