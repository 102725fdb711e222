"""With nothing else to do: from the start of a commit until the request is at the provider.

nginx logs whole milliseconds, so here the provider is a socket of this process.
"""

import random
import selectors
import socket
import statistics
import time
from contextlib import ExitStack, contextmanager

from sqlalchemy import create_engine, text

import oncebox
from benchmarks import contenders
from benchmarks.peers import payload
from benchmarks.rig import running, spread

ANSWER = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}"
ENQUEUE = text(
    "INSERT INTO pgqueuer (priority, entrypoint, payload, status) VALUES (0, 'charge', '{}', 'queued')"
)
SAMPLES, WARM_UP = 60, 10


def answer_one(selector, listener):
    """Returns when its first byte came."""
    arrived, request = None, b""
    while not request.endswith(b"}"):
        ((ready, _), *_) = selector.select(60)
        if ready.fileobj is listener:
            selector.register(listener.accept()[0], selectors.EVENT_READ)
        elif data := ready.fileobj.recv(65536):
            arrived, request = arrived or time.perf_counter(), request + data
        else:
            selector.unregister(ready.fileobj).fileobj.close()
    ready.fileobj.sendall(ANSWER)
    return arrived


@contextmanager
def timer(rig, contender, enqueue):
    """Starts the contender, and gives a function that times one call in milliseconds."""
    with (
        rig.database() as url,
        socket.create_server(("127.0.0.1", 0)) as listener,
        selectors.DefaultSelector() as selector,
        running(contender(rig, url, f"http://127.0.0.1:{listener.getsockname()[1]}", 0)),
    ):
        selector.register(listener, selectors.EVENT_READ)
        engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        outbox = oncebox.Outbox(engine)

        def time_one(number):
            with engine.begin() as connection:
                if contender is contenders.oncebox:
                    outbox.record(connection, "charge", number, payload(number))
                else:
                    connection.execute(enqueue, {"number": number})
                began = time.perf_counter()
            taken = (answer_one(selector, listener) - began) * 1000
            time.sleep(random.uniform(0.05, 0.15))
            return taken

        yield time_one
        engine.dispose()


def medians(rig, sides, enqueue=ENQUEUE):
    """The sides take turns call by call, so that drift hits all alike."""
    with ExitStack() as stack:
        timers = [stack.enter_context(timer(rig, each, enqueue)) for each in sides]
        rounds = [[time_one(number) for time_one in timers] for number in range(WARM_UP + SAMPLES)]
    return [statistics.median(taken) for taken in zip(*rounds[WARM_UP:], strict=True)]


def run(rig, repeats, count):
    both = contenders.oncebox, contenders.peer("PgQueuer")
    runs = [medians(rig, both) for _ in range(repeats)]
    ours, theirs = zip(*runs, strict=True)
    print("Idle, from commit to the provider")
    print(f"  Oncebox: {spread(ours, 1)} ms")
    print(
        f"  PgQueuer: {spread(theirs, 1)} ms; Oncebox is {spread([a / b for a, b in runs], 2)} times this"
    )
