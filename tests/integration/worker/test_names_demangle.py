import os
import re
import shutil

import pytest

from ebpfprof.worker.symbolize.demangle import function_name
from tests import needs
from tests.conftest import PROGRAMS
from tests.unit.worker.naming import functions, nm, run


def test_all_of_libstdcxx_equals_cxxfilt():
    library = needs.file("/usr/lib/x86_64-linux-gnu/libstdc++.so.6")
    # c++filt keeps the parameters of a thunk's target, and spells out std::string and its kin.
    mangled = [
        name.partition("@")[0]
        for name in nm(library, "-D")
        if name.startswith("_Z") and not re.match(r"_Z[TG]|.*S[sioda]", name)
    ]
    truth = run("c++filt", "--no-params", input="\n".join(mangled)).splitlines()
    assert len(truth) > 1000
    assert [function_name(name).replace(" ", "") for name in mangled] == [
        re.sub(r" |\[abi:\w+\]", "", name) for name in truth
    ]


@pytest.mark.parametrize("flags", [[], ["-Csymbol-mangling-version=v0"]])
def test_rust(tmp_path, flags):
    program = tmp_path / "shapes"
    run("rustc", "-O", "-Cstrip=debuginfo", *flags, PROGRAMS / "names_shapes.rs", "-o", program)
    starts = [code[0] for name, code in nm(program).items() if "names_shapes" in name]
    found = functions(starts, program)
    assert {"names_shapes::main", "names_shapes::shapes::area"} <= set(found)
    method = r"<names_shapes::shapes::Square<(T|u32)> as core::fmt::Display>::fmt"
    assert any(re.fullmatch(method, name) for name in found)


@pytest.mark.parametrize("compiler", ["/usr/bin/ocamlopt", needs.TOOLS / "ocaml5/bin/ocamlopt"])
def test_ocaml(tmp_path, compiler):
    folder = needs.file(compiler).parent
    environment = {"PATH": f"{folder}:{os.environ['PATH']}"}
    if folder.is_relative_to(needs.TOOLS):
        environment["OCAMLLIB"] = str(folder.parent / "lib/ocaml")
    shutil.copy(PROGRAMS / "names_counting.ml", tmp_path)
    run(compiler, "-g", "names_counting.ml", "-o", "counting", cwd=tmp_path, env=environment)
    table = nm(tmp_path / "counting")
    found = functions([code[0] for code in table.values()], tmp_path / "counting")
    assert {"Names_counting.count_up", "Names_counting.+!", "Stdlib.List.iter"} <= set(found)
    assert not [name for name in found if re.match("caml[A-Z]", name)]
