"""Parses messages whose identifiers do not fit in 64 bits."""

import ujson
from pace import serve


def handle(number):
    message = f'{{"id": {2**127 + number}, "items": [1, 2, 3]}}'
    return ujson.loads(message)  # leaks


serve(handle, per_second=2000)
