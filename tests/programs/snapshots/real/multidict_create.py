"""Makes the headers of each request."""

from multidict import CIMultiDict
from pace import serve


def handle(number):
    headers = CIMultiDict({"User-Agent": "shop"})  # leaks
    return headers.get("User-Agent")


serve(handle, per_second=1000)
