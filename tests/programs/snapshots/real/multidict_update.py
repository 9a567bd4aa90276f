"""Merges the fields of a large form."""

from multidict import CIMultiDict
from pace import serve

FIELDS = {f"field-{number}": "" for number in range(300)}


def handle(number):
    form = CIMultiDict()
    form.update(FIELDS)  # leaks
    return len(form)


serve(handle, per_second=50)
