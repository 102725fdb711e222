"""An MCP server that misbehaves on request. It shares no code with the product or the SDK.

Run as `python mcp_tracker.py FOLDER [PORT]`. Its ledger is FOLDER/ledger, and other files there
change how it acts. A call's `how` says what follows its write.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
PIXEL = "R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="
READ = {"annotations": {"readOnlyHint": True}, "inputSchema": {"type": "object"}}
FIELDS = {"title": {"type": "string"}, "how": {"type": "string"}, "owner": {"type": "string"}}
TOOLS = [
    {
        "name": "issues.create",
        "description": "Open an issue.",
        "inputSchema": {"type": "object", "properties": FIELDS, "required": ["title"]},
        "outputSchema": {"type": "object", "required": ["number"]},
    },
    {"name": "search", "outputSchema": {"type": "object", "required": ["hits"]}, **READ},
    {"name": "picture", **READ},
    {"name": "surroundings", **READ},
    {"name": "wipe", "inputSchema": {"type": "object"}},
]


def text(words, **more):
    return {"result": {"content": [{"type": "text", "text": words}], **more}}


def ledger():
    return list(map(json.loads, (FOLDER / "ledger").read_text().splitlines()))


def create(arguments):
    how = arguments.get("how", "")
    if how == "refuse":
        return text("The title is taken.", isError=True)
    if how == "says":
        return text("".join(arguments["words"]), isError=True)
    if how in ("-32700", "-32600", "-32601"):
        return {"error": {"code": int(how), "message": "No."}}
    with (FOLDER / "ledger").open("a") as file:
        print(json.dumps(arguments), file=file)
    if (FOLDER / "writing").exists():
        (FOLDER / "overlapped").touch()
    (FOLDER / "writing").write_text(str(os.getpid()))
    while (FOLDER / "hold").exists() or how == "hang":
        time.sleep(0.01)
    time.sleep(0.03 * (how == "slow"))
    (FOLDER / "writing").unlink(missing_ok=True)
    if how == "die":
        os._exit(1)
    if how.startswith("asks"):
        return {
            "error": {
                "code": -32600,
                "message": "Refused." if how == "asks" else "No back-channel.",
            }
        }
    if how.endswith(" after"):
        return {"error": {"code": -32600 if how[0] == "5" else -32603, "message": "It broke."}}
    if how.startswith("-"):
        return {"error": {"code": int(how), "message": "It broke."}}
    if how.startswith("huge"):
        return text('"isError": true, ' * 3_000_000, isError=how == "huge error")
    said = {"error": "The mirror is down.", "output": "Output validation error: no number"}
    if how in said:
        return text(said[how], isError=True)
    number = len(ledger())
    words = {"long": "é" * 100_000, "echo": os.environ.get("TRACKER_TOKEN")}.get(how)
    return text(words or f"Opened #{number}.", structuredContent={"number": number})


def call(name, arguments):
    if name == "issues.create":
        return create(arguments)
    if name == "picture":
        return {"result": {"content": [{"type": "image", "data": PIXEL, "mimeType": "image/gif"}]}}
    if name == "surroundings":
        return text(Path("/proc/self/environ").read_text())
    if arguments.get("title") is None:
        return {"error": {"code": -32602, "message": "Give a title."}}
    if (FOLDER / "broken search").exists():
        return text("The index is down.", isError=True)
    hits = [n for n, each in enumerate(ledger(), 1) if each["title"] == arguments["title"]]
    return text(json.dumps(hits), structuredContent={"hits": hits})


def answers(request):
    """Yields the lines that go back."""
    params, how = request.get("params", {}), None
    match request["method"]:
        case "initialize":
            info = {
                "serverInfo": {"name": "tracker", "version": "1"},
                "capabilities": {"tools": {}},
            }
            answer = {"result": {"protocolVersion": "2025-06-18", **info}}
        case "tools/list":
            tools = json.loads(path.read_text()) if (path := FOLDER / "tools").exists() else TOOLS
            page = (
                {"tools": tools[2:]}
                if "cursor" in params
                else {"tools": tools[:2], "nextCursor": "2"}
            )
            answer = {"result": page}
        case "tools/call":
            how = params.get("arguments", {}).get("how")
            answer = call(params["name"], params.get("arguments", {}))
        case _:
            answer = {"error": {"code": -32601, "message": "Method not found"}}
    if how == "flood":
        note = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"data": "x" * 200}}
        yield from [json.dumps(note)] * 20_000
        print("y" * 2_000_000, file=sys.stderr)
    if how == "asks":
        yield json.dumps({"jsonrpc": "2.0", "id": "ping", "method": "ping"})
        time.sleep(0.2)
    if how == "garble":
        answer = {"result": {"content": "\ud83d"}}
    yield json.dumps(answer | {"jsonrpc": "2.0", "id": request["id"]})


def serve_stdio():
    print("Tracker 1.0 is starting", flush=True)
    if (FOLDER / "stubborn").exists():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        note_pid(subprocess.Popen(["/bin/sleep", "600"]).pid)
    for request in map(json.loads, sys.stdin):
        if request.get("method") == "initialize":
            with (FOLDER / "greetings").open("a") as file:
                print("initialize", file=file)
        if request.get("method") == "server/discover" and (FOLDER / "old").exists():
            return
        for line in answers(request) if {"id", "method"} <= request.keys() else ():
            print(line, flush=True)
    time.sleep(600 * (FOLDER / "stubborn").exists())


def serve_http(port):
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            how = request.get("params", {}).get("arguments", {}).get("how", "")
            wanted = FOLDER / "authorization"
            if wanted.exists() and self.headers["Authorization"] != wanted.read_text():
                return self.reply(401)
            if "method" not in request:  # This is the reply to its ping.
                return self.reply(429)
            if request["method"] != "initialize" and self.headers["Mcp-Session-Id"] != str(
                os.getpid()
            ):
                error = {"code": -32000, "message": "Bad Request: No valid session ID provided"}
                return self.reply(400, json.dumps({"jsonrpc": "2.0", "id": None, "error": error}))
            if "id" not in request:
                return self.reply(202)
            if how in ("429", "403", "413"):
                return self.reply(int(how))
            if how == "asks":
                self.reply(200, "", "text/event-stream")
                return self.wfile.writelines(f"data: {x}\n\n".encode() for x in answers(request))
            lines = list(answers(request))
            if how in ("202", "303", "424", "502"):
                return self.reply(int(how))
            if how.endswith(" after"):
                return self.reply(int(how[:3]), lines[-1])
            if how == "page":
                return self.reply(200, "<p>Thanks</p>", "text/html")
            if how in ("flood", "huge"):
                return self.reply(
                    200, "".join(f"data: {x}\r\n\r\n" for x in lines), "text/event-stream"
                )
            return self.reply(200, lines[-1])

        def reply(self, status, body="", media_type="application/json"):
            self.send_response(status)
            self.send_header("Content-Type", media_type)
            self.send_header("Mcp-Session-Id", str(os.getpid()))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    print("listening", flush=True)
    server.serve_forever()


def note_pid(pid):
    with (FOLDER / "pids").open("a") as file:
        print(pid, file=file)


note_pid(os.getpid())
serve_http(int(sys.argv[2])) if sys.argv[2:] else serve_stdio()
