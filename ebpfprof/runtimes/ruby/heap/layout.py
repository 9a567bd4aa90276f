"""CRuby's structures on 64-bit processors. Offsets are in words unless their names say bytes."""

from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    """The low bits of a slot's flags: `ruby_value_type`."""

    NONE = 0
    OBJECT = 1
    CLASS = 2
    MODULE = 3
    FLOAT = 4
    STRING = 5
    REGEXP = 6
    ARRAY = 7
    HASH = 8
    STRUCT = 9
    BIGNUM = 10
    FILE = 11
    DATA = 12
    MATCH = 13
    COMPLEX = 14
    RATIONAL = 15
    SYMBOL = 20
    IMEMO = 26
    ZOMBIE = 29
    ICLASS = 28
    MOVED = 30


class Imemo(IntEnum):
    """The kinds of the interpreter's own objects, from internal/imemo.h."""

    ENV = 0
    METHOD_ENTRY = 6
    ISEQ = 7
    CALL_CACHE = 12
    CONSTANT_CACHE = 13


KIND_MASK = 0x1F
IMEMO_SHIFT = 12
SMALLEST_SLOT = 40
HAS_GENERIC_IVARS = 1 << 10
USER0, USER1, USER2, USER3 = (1 << bit for bit in range(12, 16))
SHAPE_SHIFT = 32
TOO_COMPLEX = 2
"""The shape of objects that keep their instance variables in a table."""


class Layout(NamedTuple):
    variable_width: bool
    """Slots have several sizes and hold more inline, and shapes describe instance variables."""
    undefined: int
    """Qundef."""
    last_operator: int
    """Larger IDs have a serial number above four bits of scope."""
    singleton: int
    shared_string: int
    shared_array: int
    array_length_mask: int
    struct_length_mask: int

    page_bytes: int
    page_start: int
    # In rb_objspace_t.
    mark_stack: int
    pages: int
    finalizers: int
    object_ids: int
    weak_lists: tuple[int, ...]
    objspace_words: int
    # In rb_vm_t.
    weak_tables: tuple[int, ...]
    """Counted from its member `objspace`."""
    vm_words: int
    # In rb_classext_t.
    ivars: int
    constants: int
    subclass_links: int
    # In an instruction sequence's body.
    local_table: int
    local_count: int

    frame_words: int
    thread_context: int


LAYOUTS = {
    "3.1": Layout(
        variable_width=False,
        undefined=0x34,
        last_operator=0xA9,
        singleton=USER0,
        shared_string=USER2,
        shared_array=USER2,
        array_length_mask=0x3,
        struct_length_mask=0x3,
        page_bytes=1 << 14,
        page_start=4,
        mark_stack=26,
        pages=32,
        finalizers=41,
        object_ids=138,
        weak_lists=(),
        objspace_words=140,
        weak_tables=(2, 6),
        vm_words=1180,
        ivars=1,
        constants=3,
        subclass_links=7,
        local_table=19,
        local_count=30,
        frame_words=8,
        thread_context=5,
    ),
    "3.4": Layout(
        variable_width=True,
        undefined=0x24,
        last_operator=0xAA,
        singleton=USER1,
        shared_string=USER0,
        shared_array=USER0,
        array_length_mask=0x7F,
        struct_length_mask=0x7F,
        page_bytes=1 << 16,
        page_start=5,
        mark_stack=98,
        pages=104,
        finalizers=112,
        object_ids=273,
        weak_lists=(275,),
        objspace_words=278,
        weak_tables=(3, 5),
        vm_words=1200,
        ivars=0,
        constants=1,
        subclass_links=7,
        local_table=18,
        local_count=29,
        frame_words=7,
        thread_context=6,
    ),
}
