"""Writes replies to clients, of which one in ten has gone away."""

import contextlib

import ujson
from pace import serve


class Client:
    def __init__(self, gone):
        self.gone = gone

    def write(self, text):
        if self.gone:
            raise BrokenPipeError


def handle(number):
    reply = {"request": number, "items": list(range(200))}
    with contextlib.suppress(BrokenPipeError):
        ujson.dump(reply, Client(gone=number % 10 == 0))  # leaks


serve(handle, per_second=1000)
