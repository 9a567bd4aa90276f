"""Takes a header out of each request, if it has one."""

from multidict import CIMultiDict
from pace import serve


def handle(number):
    headers = CIMultiDict(Accept="*/*")
    return headers.pop("Authorization", None)  # leaks


serve(handle, per_second=1000)
