"""Takes a header out of each request."""

from multidict import CIMultiDict
from pace import serve


def handle(number):
    headers = CIMultiDict(Authorization=f"Bearer {number:040}")  # leaks
    return headers.pop("Authorization")


serve(handle, per_second=1000)
