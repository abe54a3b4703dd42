"""As much of W&B's server as a run with artifacts needs, on loopback."""

import contextlib
import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"name": "p", "entity": {"name": "e"}}


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.configs, self.aliases, self.stream, self.uploads = {}, [], [], []

    def answer(self, operation, given):
        name = given.get("name") or given.get("id")
        run = {"id": name, "name": name, "project": PROJECT, "historyLineCount": 0}
        if operation == "UpsertBucket":
            self.configs[name] = given.get("config") or self.configs.get(name, "{}")
            return {"upsertBucket": {"bucket": run, "inserted": True}}
        if operation == "RunResumeStatus" and name in self.configs:
            run |= {"config": self.configs[name], "wandbConfig": '{"t": 1}', "summaryMetrics": "{}"}
            tails = {"historyTail": "[]", "eventsTail": "[]"}
            counts = {"logLineCount": 0, "eventsLineCount": 0}
            return {"model": {**PROJECT, "bucket": run | tails | counts}}
        if operation == "CreateArtifact":
            self.aliases.append(sorted(each["alias"] for each in given["input"]["aliases"]))
            artifact = {"id": "a", "state": "PENDING", "artifactSequence": {}}
            return {"createArtifact": {"artifact": artifact}}
        if operation in ("CreateArtifactManifest", "UpdateArtifactManifest"):
            file = {"id": "f", "uploadUrl": f"{self.url}/upload", "uploadHeaders": []}
            key = operation[0].lower() + operation[1:]
            return {key: {"artifactManifest": {"id": "m", "file": file}}}
        if operation == "CommitArtifact":
            return {"commitArtifact": {"artifact": {"id": "a"}}}
        if operation == "CreateRunFiles":
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if operation == "ArtifactType":
            return {"project": None}
        if "Viewer" in operation:
            return {"viewer": {"id": "u", "entity": "e", "username": "u", "teams": {"edges": []}}}
        return {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, data = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        if self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            data = self.server.answer(operation, request.get("variables") or {})
        elif self.path.endswith("/file_stream"):
            self.server.stream.append(json.loads(body))
        elif self.path == "/upload":
            self.server.uploads.append(json.loads(body))
        reply = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving():
    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
