"""The names of classes, as Java programmers write them."""

_PRIMITIVE_NAMES = ("boolean", "byte", "char", "short", "int", "long", "float", "double")
_PRIMITIVES = dict(zip("ZBCSIJFD", _PRIMITIVE_NAMES, strict=True))


def class_name(internal: str) -> str:
    """`[[Ljava/lang/String;` is `java.lang.String[][]`."""
    # A hidden class, such as a lambda's, has a plus where Java shows a slash.
    name = internal.replace("/", ".").replace("+0x", "/0x")
    element = name.lstrip("[")
    if dimensions := len(name) - len(element):
        element = _PRIMITIVES.get(element) or element[1:].removesuffix(";")
    return element + "[]" * dimensions
