"""Builds of tests/programs/mover.c."""

STATIC = ("-static", "-DSYSTEM_MALLOC")
SMALL = "-DPADDING=16"
PRELOADED = ("-DLIBRARY", "-shared", "-fPIC")


def mover(build, *flags, compiler="gcc"):
    return build(
        "mover.c", "-fno-optimize-sibling-calls", "-fno-builtin", *flags, compiler=compiler
    )
