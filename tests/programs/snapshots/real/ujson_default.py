"""Logs events that hold an object with a name outside ASCII."""

import ujson
from pace import serve


class Customer:
    def __repr__(self):
        return f"Customer(Zoë, {id(self)})"  # leaks


def handle(number):
    event = {"request": number, "customer": Customer()}
    return ujson.dumps(event, default=repr)


serve(handle, per_second=1000)
