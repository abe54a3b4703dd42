"""SFTP, FTP and WebHDFS servers on loopback, in this process, each over one directory."""

import asyncio
import contextlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

USER, PASSWORD = "trainer", "loopback-password"


@contextlib.contextmanager
def sftp(top):
    """``hang_up()`` closes every connection. While ``loses_data``, a file fails at its close."""
    import asyncssh

    class Server(asyncssh.SSHServer):
        def connection_made(self, connection):
            connections.append(connection)

        def password_auth_supported(self):
            return True

        def validate_password(self, user, password):
            return (user, password) == (USER, PASSWORD)

    class Files(asyncssh.SFTPServer):
        def __init__(self, channel):
            super().__init__(channel, chroot=os.fsencode(top))

        def close(self, file):
            if file.writable() and host.loses_data():
                file.truncate(0)
                file.close()
                raise asyncssh.SFTPFailure("Failure")
            file.close()

        def posix_rename(self, old, new):
            if not host.renames:
                raise asyncssh.SFTPOpUnsupported("Operation unsupported")
            return super().posix_rename(old, new)

    async def listen():
        key = asyncssh.generate_private_key("ssh-ed25519")
        return await asyncssh.listen(
            "127.0.0.1", 0, server_factory=Server, server_host_keys=[key], sftp_factory=Files
        )

    async def hang_up():
        while connections:
            (connection := connections.pop()).close()
            await connection.wait_closed()

    connections, loop = [], asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    host = SimpleNamespace(
        url=f"sftp://{USER}:{PASSWORD}@127.0.0.1:{server.get_port()}",
        options={"look_for_keys": False, "allow_agent": False},
        hang_up=lambda: asyncio.run_coroutine_threadsafe(hang_up(), loop).result(),
        loses_data=bool,
        renames=True,
    )
    try:
        yield host
    finally:
        host.hang_up()
        loop.call_soon_threadsafe(server.close)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def ftp(top):
    """``refuse(command, argument)`` may give a reply to send in place of the server's."""
    from pyftpdlib import authorizers, handlers, ioloop, servers

    class Handler(handlers.FTPHandler):
        authorizer = authorizers.DummyAuthorizer()

        def pre_process_command(self, line, command, argument):
            if reply := host.refuse(command, argument):
                return self.respond(reply)
            return super().pre_process_command(line, command, argument)

    def serve():
        while not over.is_set():
            server.ioloop.loop(timeout=0.01, blocking=False)
        server.close_all()

    Handler.authorizer.add_user(USER, PASSWORD, str(top), perm="elradfmw")
    server, over = servers.FTPServer(("127.0.0.1", 0), Handler, ioloop.IOLoop()), threading.Event()
    url = f"ftp://{USER}:{PASSWORD}@127.0.0.1:{server.address[1]}"
    host = SimpleNamespace(url=url, options=None, refuse=lambda command, argument: None)
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield host
    finally:
        over.set()
        thread.join()


@contextlib.contextmanager
def web(answer):
    """``answer(target, body)`` gives a status, a body (bytes or JSON) and headers."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, headers = answer(self.path, sent)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response_only(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_DELETE = reply

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def webhdfs(top):
    """An imitation. ``fault(operation, on_data_node)`` may give a status and an exception."""

    def status(path, name=""):
        kind = "DIRECTORY" if path.is_dir() else "FILE"
        return {"type": kind, "length": path.stat().st_size, "pathSuffix": name}

    def carry_out(operation, path, query, sent):
        if operation in ("CREATE", "APPEND"):
            with open(path, "wb" if operation == "CREATE" else "ab") as file:
                file.write(sent)
        elif operation == "OPEN":
            return path.read_bytes()[int(query["offset"]) :][: int(query["length"])]
        elif operation == "GETFILESTATUS":
            return {"FileStatus": status(path)}
        elif operation == "LISTSTATUS":
            found = [status(p, p.name) for p in path.iterdir()] if path.is_dir() else [status(path)]
            return {"FileStatuses": {"FileStatus": found}}
        elif operation == "MKDIRS":
            path.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            return {"boolean": False}
        elif operation == "DELETE":
            (path.rmdir if path.is_dir() else path.unlink)()
        elif (target := Path(f"{top}{query['destination']}")).exists():
            return {"boolean": False}
        else:
            path.rename(target)
        return {"boolean": True}

    def answer(target, sent):
        url = urlsplit(target)
        query, path = dict(parse_qsl(url.query)), unquote(url.path).removeprefix("/webhdfs/v1")
        failure = host.fault(query["op"], "node" in query)
        if not failure and query["op"] in ("CREATE", "APPEND", "OPEN") and "node" not in query:
            return 307, b"", {"Location": f"http://{address}{target}&node=1"}
        with contextlib.suppress(FileNotFoundError):
            if not failure:
                return 200, carry_out(query["op"], Path(f"{top}{path}"), query, sent), {}
        code, name = failure or (404, "FileNotFoundException")
        return code, {"RemoteException": {"exception": name, "message": path * 200}}, {}

    with web(answer) as address:
        host = SimpleNamespace(url=f"webhdfs://{address}", options=None, fault=lambda *_: None)
        yield host


@contextlib.contextmanager
def arrow(top):
    """fsspec's wrapper, which serves ``hdfs://``, over pyarrow's local file system."""
    import fsspec
    import pyarrow.fs
    from fsspec.implementations.arrow import ArrowFSWrapper

    class LikeHadoop(ArrowFSWrapper):
        def __init__(self, **options):
            super().__init__(pyarrow.fs.LocalFileSystem(), **options)

    fsspec.register_implementation("likehadoop", LikeHadoop, clobber=True)
    yield SimpleNamespace(url=f"likehadoop://{top}", options=None)
