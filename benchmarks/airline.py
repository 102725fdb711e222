"""Replay a model's recorded write calls, with each message delivered twice.

The file has `tools`, by name, each with its `parameters`; and `conversations`, each with an `id` and
`calls` of `message`, `tool`, `arguments` and `refused`, which is the provider's error or null.
"""

import json
import logging
import re
import subprocess
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from functools import partial, reduce
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

import oncebox
from benchmarks.rig import ONCEBOX, running, sql


class Airline(ThreadingHTTPServer):
    """It answers each call as the real one did. A call beyond the recording gets the last answer again."""

    def __init__(self, conversations):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answers, self.ledger = defaultdict(list), defaultdict(list)
        self.as_recorded = {}
        for conversation in conversations:
            for call in conversation["calls"]:
                event = event_key(conversation, call["message"])
                self.answers[event, *action(call)].append(call["refused"])
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def refusal(self, conversation, event, call):
        recorded = self.as_recorded.get(action(call), action(call))
        answers = self.answers[event, *recorded] or [None]
        refusal = answers.pop(0) if len(answers) > 1 else answers[0]
        if refusal is None:
            self.ledger[conversation].append(recorded)
        return refusal


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        refusal = self.server.refusal(sent["conversation"], sent["event"], sent)
        self.send_response(422 if refusal else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"error": refusal}).encode())

    def log_message(self, *_):
        pass


def event_key(conversation, message):
    return f"{conversation['id']}:{message}"


def action(call):
    """Numbers are compared by value, as JSON has them."""
    arguments = json.loads(json.dumps(call["arguments"]), parse_int=float)
    return call["tool"], json.dumps(arguments, sort_keys=True)


def without(call, paths):
    """The call as a model makes it again, when the answer tells it to leave these fields out."""
    call = deepcopy(call)
    for *parents, name in (path.split(".") for path in paths):
        steps = (int(step) if step.isdecimal() else step for step in parents)
        del reduce(lambda value, step: value[step], steps, call["arguments"])[name]
    return call


def at_once(messages):
    return [message for message in messages for _ in range(2)]


def afterwards(messages):
    return messages * 2


def replay(rig, recording, deliveries):
    conversations = recording["conversations"]
    with rig.database() as url, Airline(conversations) as airline:
        body = {"conversation": "run.conversation", "event": "event_key"}
        body |= {"tool": "kind", "arguments": "payload"}
        http = {
            "url": f"http://127.0.0.1:{airline.server_port}/",
            "json": {name: f"{{{{ {value} }}}}" for name, value in body.items()},
        }
        kinds = {
            name: {"schema": tool["parameters"], "repeat": "at_most_once", "http": http}
            for name, tool in recording["tools"].items()
        }
        rig.outbox(url, **kinds)
        outbox = oncebox.Outbox(url)

        def converse(conversation):
            calls = groupby(conversation["calls"], lambda call: call["message"])
            for message, made in deliveries([(number, list(made)) for number, made in calls]):
                run = {"conversation": conversation["id"]}
                tools = outbox.tools(event_key(conversation, message), run=run, wait=60)
                for call in made:
                    answer = tools.call(call["tool"], call["arguments"])
                    if undeclared := re.findall(r"(\S+): is not a field", str(answer)):
                        again = without(call, undeclared)
                        airline.as_recorded[action(again)] = action(call)
                        tools.call(again["tool"], again["arguments"])

        dispatch = [*ONCEBOX, "dispatch", "--database-url", url]
        with running(dispatch, quiet=True), ThreadPoolExecutor(4) as threads:
            list(threads.map(converse, conversations))
        stops = sql(url, "SELECT count(*) FROM oncebox.stopped_call")
        outbox.engine.dispose()
        airline.shutdown()
    return (
        f"{compared(airline, conversations)}, {stops} calls stopped and "
        f"{len(airline.as_recorded)} made again without undeclared fields"
    )


def replay_guarded(rig, recording, deliveries):
    """Each tool raises ValueError for a refusal. No dispatcher runs.

    A call that is stopped as doubtful is made again, as its answer tells a model to. It then awaits a
    person, who approves it if the recorded model made it in a first delivery.
    """
    conversations, needed_a_person = recording["conversations"], []
    with rig.database() as url, Airline(conversations) as airline:
        rig.outbox(url)
        outbox = oncebox.Outbox(url)

        def guarded(name, conversation, event):
            def tool(**arguments):
                call = {"tool": name, "arguments": arguments}
                if refusal := airline.refusal(conversation["id"], event, call):
                    raise ValueError(refusal)
                return "Done."

            return oncebox.guard(tool, name=name)

        def make(tool, arguments):
            with suppress(ValueError):
                answer = tool(**arguments)
                return answer.receipt if isinstance(answer, oncebox.Sentence) else None

        def converse(conversation):
            calls, seen = groupby(conversation["calls"], lambda call: call["message"]), set()
            for message, made in deliveries([(number, list(made)) for number, made in calls]):
                event = event_key(conversation, message)
                tools = {name: guarded(name, conversation, event) for name in recording["tools"]}
                with outbox.tools(event, run={"conversation": conversation["id"]}):
                    for call in made:
                        again = partial(make, tools[call["tool"]], call["arguments"])
                        receipt = again()
                        if message in seen or not receipt or receipt.ok:
                            continue
                        if (receipt := again()) and receipt.state == "awaiting_approval":
                            needed_a_person.append(conversation["id"])
                            approve = [*ONCEBOX, "approve", str(receipt.id), "--database-url", url]
                            subprocess.run(approve, check=True, capture_output=True)
                            again()
                seen.add(message)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(converse, conversations))
        outbox.engine.dispose()
        airline.shutdown()
    return (
        f"{compared(airline, conversations)}; {len(needed_a_person)} calls in "
        f"{len(set(needed_a_person))} conversations needed a person"
    )


def compared(airline, conversations):
    real = {
        each["id"]: [action(call) for call in each["calls"] if call["refused"] is None]
        for each in conversations
    }
    wrong = [name for name, actions in real.items() if airline.ledger[name] != actions]
    sent, meant = (sum(map(len, each.values())) for each in (airline.ledger, real))
    return (
        f"{len(real) - len(wrong)} of {len(real)} end as they really did, with {sent} actions for {meant}"
        + (f" (not {', '.join(wrong[:10])})" if wrong else "")
    )


def run(rig, path):
    recording = json.loads(path.read_bytes())
    logging.getLogger("oncebox").setLevel(logging.ERROR)  # Each conflict would log its advice.
    print("Recorded conversations, with each message delivered twice and no option on any kind")
    for name, way in (("Sent by dispatchers", replay), ("Guarded", replay_guarded)):
        print(f"  {name}, again at once:", way(rig, recording, at_once), flush=True)
        print(
            f"  {name}, again after the last message:", way(rig, recording, afterwards), flush=True
        )
