"""Passes the headers of each request on."""

from multidict import CIMultiDict
from pace import serve


def handle(number):
    headers = CIMultiDict({"Accept": "*/*", "Host": "shop", "User-Agent": "shop"})  # leaks
    return [f"{name}: {value}" for name, value in headers.items()]


serve(handle, per_second=500)
